// Skip WebGL's drawing, except for the one frame after `window.wantsFrame = true`.
// viser redraws at least once a second. A busy machine without a GPU falls ever further behind that.
window.wantsFrame = false;
let hasDrawn = false;
for (const name of ["clear", "drawArrays", "drawElements", "drawArraysInstanced", "drawElementsInstanced"]) {
  const draw = WebGL2RenderingContext.prototype[name];
  WebGL2RenderingContext.prototype[name] = function (...values) {
    if (!window.wantsFrame) return;
    draw.apply(this, values);
    if (!hasDrawn) queueMicrotask(() => (window.wantsFrame = hasDrawn = false));
    hasDrawn = true;
  };
}
