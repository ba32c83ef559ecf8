// Show the pixel and the 3D point under the pointer. A click shows the correction that extracts the object there.
for (const figure of document.querySelectorAll(".pointable")) {
  const image = figure.querySelector("img");
  const { intrinsics, pose, step, millimeters } = JSON.parse(figure.dataset.geometry);

  const findPixel = (event) => {
    const frame = image.getBoundingClientRect();
    const along = (share, size) => Math.min(Math.max(Math.floor(share * size), 0), size - 1);
    return [
      along((event.clientX - frame.left) / frame.width, image.naturalWidth),
      along((event.clientY - frame.top) / frame.height, image.naturalHeight),
    ];
  };

  // The page holds subsampled depth, so this uses the nearest sample.
  const describePoint = ([x, y]) => {
    const row = Math.min(Math.round(y / step), millimeters.length - 1);
    const column = Math.min(Math.round(x / step), millimeters[0].length - 1);
    const depth = millimeters[row][column] / 1000;
    if (!depth) return "";
    const right = (depth * (column * step - intrinsics[0][2])) / intrinsics[0][0];
    const down = (depth * (row * step - intrinsics[1][2])) / intrinsics[1][1];
    const point = pose.slice(0, 3).map((axis) => axis[0] * right + axis[1] * down + axis[2] * depth + axis[3]);
    return `, near [${point.map((value) => value.toFixed(3)).join(", ")}] m`;
  };

  image.addEventListener("pointermove", (event) => {
    const pixel = findPixel(event);
    figure.querySelector("output").textContent = `pixel [${pixel.join(", ")}]${describePoint(pixel)}`;
  });

  image.addEventListener("click", (event) => {
    const [x, y] = findPixel(event);
    const marker = figure.querySelector("circle");
    marker.setAttribute("cx", x + 0.5);
    marker.setAttribute("cy", y + 0.5);
    marker.setAttribute("visibility", "visible");
    const lines = figure.querySelector("pre");
    lines.textContent = `[[extract]]\nname = "my_object"\npicture = ${figure.dataset.picture}\npixel = [${x}, ${y}]`;
    lines.hidden = false;
  });
}
