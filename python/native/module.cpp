// The extension rope_jit._native; rope_jit/_native.pyi says what each function does.

#include <nanobind/nanobind.h>

#include <exception>

#include "python/native/capsules.hpp"
#include "python/native/models.hpp"
#include "python/native/outputs.hpp"
#include "python/native/prepared.hpp"
#include "python/native/sites.hpp"
#include "request/translate.hpp"
#include "ropejit/ropejit.hpp"
#include "runtime/engine.hpp"
#include "runtime/shift.hpp"
#include "runtime/validate/resolve.hpp"

namespace ropejit::python {
namespace {

// Both are made under the GIL and never destroyed, since exit handlers and daemon threads may still
// call. No static initialiser guards them: Python code runs meanwhile and can hand over the GIL.
const PyTorch* the_pytorch = nullptr;
Engine* the_engine = nullptr;

const PyTorch& pytorch() {
  if (the_pytorch == nullptr) the_pytorch = new PyTorch(nb::module_::import_("rope_jit._hooks"));
  return *the_pytorch;
}

/// Made at the first call, so that a program can set ROPE_JIT_* after its imports.
Engine& shared_engine() {
  if (the_engine != nullptr) return *the_engine;
  Options options = Options::from_environment();
  if (options.nvrtc.empty()) {
    const nb::object directories = pytorch().hook("nvrtc_directories")();
    for (const nb::handle directory : directories) {
      options.nvrtc.emplace_back(nb::cast<nb::bytes>(directory).c_str());
    }
  }
  if (the_engine == nullptr) the_engine = new Engine(options);
  return *the_engine;
}

/// What a call writes besides its outputs.
nb::tuple others_written(const nb::tuple& tensors, const Keywords& keywords, const Call& call) {
  nb::list written;
  for (std::size_t index = 0; index < call.tensors.size(); ++index) {
    if (call.tensors[index].write_back) written.append(item_of(tensors, index));
    if (const auto scales = keywords.of_tensor("dynamic_scale", index, call.tensors.size()))
      written.append(handle_of(scales));
  }
  return nb::steal<nb::tuple>(checked(PyList_AsTuple(written.ptr())).release());
}

nb::tuple run(const nb::tuple& tensors, const Keywords& keywords) {
  const PyTorch& torch = pytorch();
  nb::tuple outputs = choose_outputs(torch, tensors, keywords);
  const Call call = translate(keywords, tensors.ptr(), outputs.ptr());
  Engine& engine = shared_engine();
  Stream stream = torch.prepare_work(call.tensors[0].input.device);
  {
    const nb::gil_scoped_release release;
    engine.run(resolve(call), stream);
  }
  if (outputs.is(tensors) || keywords.has("out")) torch.mark_written(outputs);
  if (keywords.has("write_back") || keywords.has("dynamic_scale"))
    torch.mark_written(others_written(tensors, keywords, call));
  return outputs;
}

nb::object run_if_plain(const nb::tuple& tensors, const nb::dict& options) {
  const Keywords keywords(pytorch(), options);
  if (keywords.has("streams") || !pytorch().is_plain(tensors, keywords)) return nb::none();
  try {
    return run(tensors, keywords);
  } catch (const Unreadable&) {
    return nb::none();
  }
}

void run_backward(const nb::tuple& tensors, const nb::dict& options, const nb::tuple& output_grads,
                  const nb::tuple& input_grads, const nb::tuple& weight_grads) {
  const PyTorch& torch = pytorch();
  const Keywords keywords(pytorch(), options);
  auto [forward, gradients, workspace] =
      translate_backward(keywords, tensors.ptr(), output_grads.ptr(), input_grads.ptr());
  // Those of all weights, and then of all biases.
  const std::size_t count = forward.tensors.size();
  keywords.count_items(weight_grads.ptr(), "weight_grads", 2 * count, 2 * count);
  bool any_weight = false;
  for (std::size_t index = 0; index < forward.tensors.size(); ++index) {
    for (const VectorWord& vector : kVectorWords) {
      const nb::handle given = item_of(weight_grads, vector.place * count + index);
      if (given.is_none()) continue;
      torch.read(given, "weight_grads", Access{}, gradients[index].*vector.gradient);
      any_weight = true;
    }
  }
  nb::object scratch;
  if (any_weight) {
    scratch = torch.hook("new_workspace")(item_of(tensors, 0), workspace_size(forward));
    torch.read(scratch, "workspace", Access{}, workspace);
  }
  Engine& engine = shared_engine();
  Stream stream = torch.prepare_work(forward.tensors[0].input.device);
  const nb::gil_scoped_release release;
  engine.run(resolve_backward(forward, gradients, workspace), stream);
}

void shift(const nb::tuple& keys, const Keywords& keywords) {
  const PyTorch& torch = pytorch();
  const Shift shift = translate_shift(keywords, keys.ptr());
  const bool moves = keywords.has("slots") || keywords.has("out") || keywords.has("out_slots");
  nb::object scratch;
  Tensor workspace;
  if (const std::size_t floats = moves ? workspace_size(shift) : 0; floats != 0) {
    scratch = torch.hook("new_workspace")(item_of(keys, 0), floats);
    torch.read(scratch, "workspace", Access{}, workspace);
  }
  Engine& engine = shared_engine();
  Stream stream = torch.prepare_work(shift.layers.empty() ? kHost : shift.layers[0].keys.device);
  {
    const nb::gil_scoped_release release;
    run_shift(engine, shift, workspace, stream);
  }
  nb::list written;
  for (std::size_t index = 0; index < shift.layers.size(); ++index) {
    const auto own = [&](Key key) { return keywords.of_tensor(key, index, shift.layers.size()); };
    written.append(own("out") != nullptr ? handle_of(own("out")) : item_of(keys, index));
    const Key scales =
        own("out_dynamic_scale") != nullptr ? Key("out_dynamic_scale") : Key("dynamic_scale");
    if (own(scales) != nullptr) written.append(handle_of(own(scales)));
  }
  torch.mark_written(nb::steal<nb::tuple>(checked(PyList_AsTuple(written.ptr())).release()));
}

bool shift_if_plain(const nb::tuple& keys, const nb::dict& options) {
  const Keywords keywords(pytorch(), options);
  if (!pytorch().is_plain(keys, keywords)) return false;
  try {
    shift(keys, keywords);
    return true;
  } catch (const Unreadable&) {
    return false;
  }
}

void validate(const nb::tuple& tensors, const nb::tuple& outputs, const nb::dict& options,
              nb::handle describe) {
  validate_overlap(
      translate(Keywords(pytorch(), options, {describe}), tensors.ptr(), outputs.ptr()));
}

void check_values(const nb::tuple& tensors, const nb::tuple& outputs, const nb::dict& options) {
  const Keywords keywords(pytorch(), options);
  const Problem problem = resolve(translate(keywords, tensors.ptr(), outputs.ptr()));
  Engine& engine = shared_engine();
  Stream stream = pytorch().prepare_work(problem.device);
  const nb::gil_scoped_release release;
  engine.check_values(problem, stream);
}

Prepared prepare(const nb::tuple& tensors, const nb::tuple& outputs, const nb::dict& options,
                 const nb::tuple& input_owners, const nb::tuple& output_owners,
                 nb::handle describe) {
  const Call call =
      translate(Keywords(pytorch(), options, {describe}), tensors.ptr(), outputs.ptr());
  return {pytorch(), call, input_owners, output_owners, {describe}};
}

nb::tuple read_statistics() {
  const Statistics counts = the_engine != nullptr ? the_engine->statistics() : Statistics{};
  return nb::make_tuple(counts.launches, counts.host_calls, counts.compiles, counts.cache_hits,
                        counts.tunings);
}

nb::list list_words() {
  nb::list words;
  for (const Word& word : kWords) {
    if (word.only_in_shift) continue;
    const auto text = [](const char* name) { return name != nullptr ? name : ""; };
    words.append(
        nb::make_tuple(text(word.keyword), word.holds != Holds::no_array, text(word.flag.name)));
  }
  return words;
}

PyObject* exception_for(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_type:
      return PyExc_TypeError;
    case ErrorCode::invalid_argument:
    case ErrorCode::unsupported:
      return PyExc_ValueError;
    case ErrorCode::io_failed:
      return PyExc_OSError;
    default:
      return PyExc_RuntimeError;
  }
}

void translate_exception(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A message may quote a path or a file that is not UTF-8.
    PyErr_Format(exception_for(error.code()), "%s", error.what());
  }
}

void bind_engine(nb::module_& module) {
  nb::register_exception_translator(translate_exception);
  module.attr("version") = version();
  module.attr("max_tensors") = kMaxTensors;
  module.attr("max_head_dim") = kMaxHeadDim;
  module.attr("max_heads_under_one_norm") = kMaxHeadsUnderOneNorm;
  module.attr("default_norm_eps") = Norm{}.epsilon;
  module.def("run", [](const nb::tuple& tensors, const nb::dict& options) {
    return run(tensors, Keywords(pytorch(), options));
  });
  module.def("run_if_plain", run_if_plain);
  module.def("shift", [](const nb::tuple& keys, const nb::dict& options) {
    shift(keys, Keywords(pytorch(), options));
  });
  module.def("shift_if_plain", shift_if_plain);
  module.def("run_backward", run_backward);
  module.def("is_plain", [](const nb::tuple& tensors, const nb::dict& options) {
    return pytorch().is_plain(tensors, Keywords(pytorch(), options));
  });
  module.def("choose_outputs", [](const nb::tuple& tensors, const nb::dict& options) {
    return choose_outputs(pytorch(), tensors, Keywords(pytorch(), options));
  });
  module.def("validate", validate);
  module.def("check_values", check_values);
  module.def("inspect_capsule", inspect_capsule);
  module.def("words", list_words);
  module.def("statistics", read_statistics);
}

void bind_patch(nb::module_& module) {
  module.def("prepare", prepare);
  nb::class_<Prepared>(module, "Prepared")
      .def("run", [](const Prepared& call, const nb::args& inputs) {
        return call.run(shared_engine(), inputs);
      });
  module.def("has_hooks", [](nb::handle each) { return pytorch().has_hooks(each); });
  const auto any = nb::arg().none();
  nb::class_<Sites>(module, "Sites")
      .def("__init__",
           [](Sites* sites, nb::handle lazy, nb::handle storage, nb::handle describe) {
             new (sites) Sites(pytorch, lazy, storage, describe);
           })
      .def("key_of", &Sites::key_of)
      .def("recall", &Sites::recall, any, any, any, any)
      .def("call", &Sites::call, any, any, any, any, any)
      .def("view", &Sites::view);
}

}  // namespace
}  // namespace ropejit::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  // What the_pytorch holds lives until the process ends, by design.
  nanobind::set_leak_warnings(false);
  ropejit::python::bind_engine(module);
  ropejit::python::bind_patch(module);
  bind_models(module);
}
