// The Python module. It is built once for each instruction set, as a library of its own, so the linker
// can never mix a wider set's code into a narrower one's.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <tuple>

#include "kernels.h"

namespace nb = nanobind;

namespace {

// A pointer comes from a contiguous array of exactly its type: a converted copy would lose the output.
template <class Parameter>
Parameter from_python(nb::handle argument) {
  if constexpr (std::is_pointer_v<Parameter>) {
    using Array = nb::ndarray<std::remove_pointer_t<Parameter>, nb::c_contig, nb::device::cpu>;
    return nb::cast<Array>(argument, /*convert=*/false).data();
  } else {
    return nb::cast<Parameter>(argument);
  }
}

template <class>
using Handle = nb::handle;

template <class... Parameters>
void define(nb::module_& module, const char* name, void (*kernel)(Parameters...)) {
  module.def(name, [kernel](Handle<Parameters>... arguments) {
    const std::tuple<Parameters...> values{from_python<Parameters>(arguments)...};
    nb::gil_scoped_release unlocked;
    std::apply(kernel, values);
  });
}

// Widest first. Python asks the baseline module before it imports another.
nb::list instruction_sets() {
  nb::list sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
    sets.append("avx512");
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi")) {
    sets.append("avx2");
  }
#endif
  sets.append("baseline");
  return sets;
}

}  // namespace

#define SB_DEFINE(kernel) define(module, #kernel, kernel)
#define SB_MODULE(name) NB_MODULE(name, module)  // one more level, so that SB_MODULE_NAME is expanded

SB_MODULE(SB_MODULE_NAME) {
  module.attr("TILE") = kTile;
  module.attr("RUN") = kRun;
  module.attr("WIDEST_LANES") = kWidestLanes;
  module.attr("LOSS_STRIP") = kLossStrip;
  module.def("instruction_sets", instruction_sets);
  module.def("set_threads", set_threads);
  SB_DEFINE(project);
  SB_DEFINE(project_backward);
  SB_DEFINE(write_entries);
  SB_DEFINE(blend);
  SB_DEFINE(draw);
  SB_DEFINE(redraw);
  SB_DEFINE(blend_backward);
  SB_DEFINE(color_loss);
  SB_DEFINE(depth_gradient);
  SB_DEFINE(adam);
  SB_DEFINE(index_blocks);
  SB_DEFINE(find_blocks);
  SB_DEFINE(integrate);
  SB_DEFINE(carve);
  SB_DEFINE(count_cubes);
  SB_DEFINE(write_cubes);
  SB_DEFINE(draw_meshes);
  SB_DEFINE(hidden_light);
  SB_DEFINE(shade_lattice);
  SB_DEFINE(shade_cells);
  SB_DEFINE(shade_contacts);
}
