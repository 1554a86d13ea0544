#pragma once

#include "python/native/pytorch.hpp"

namespace ropejit::python {

/// What `patch` does for an eager call that is like an earlier one, which is all that a decode step
/// has. It works on the objects of rope_jit/_patch/run/, and leaves every other call to their
/// methods. Those define what happens here, and are what torch.compile traces.
class Sites {
 public:
  /// `torch` is first called when it is needed, since that counts the GPUs. `describe` gives the
  /// key of an argument that is neither a plain tensor nor a current `Lazy`.
  Sites(const PyTorch& (*torch)(), nb::handle lazy_type, nb::handle storage_type,
        nb::handle describe);

  /// Returns the key under which a `Prover` keeps the plan for what a guard has read.
  [[nodiscard]] nb::object key_of(nb::handle read) const;
  /// Returns the plan of a call that is like an earlier one, with its tensors; or else None.
  [[nodiscard]] nb::object recall(nb::handle prover, nb::handle callee, nb::handle given,
                                  nb::handle named) const;
  /// Does what `Site.take` does.
  [[nodiscard]] nb::object call(nb::handle site, nb::handle scope, nb::handle callee,
                                nb::handle given, nb::handle named) const;
  /// Returns what `Lazy.step` would if that is views which were planned before, and else None.
  [[nodiscard]] nb::object view(nb::handle lazy, nb::handle name, nb::handle given,
                                nb::handle named) const;

 private:
  struct Found;
  struct Inputs;

  [[nodiscard]] nb::handle current(nb::handle lazy) const;
  [[nodiscard]] bool has_key(nb::handle read, nb::handle key) const;
  [[nodiscard]] Found find(nb::handle prover, nb::handle callee, nb::handle given,
                           nb::handle named) const;
  [[nodiscard]] Inputs gather(nb::handle site, nb::handle scope, nb::handle tensors) const;
  [[nodiscard]] nb::object new_storage(nb::handle scope, nb::handle value,
                                       const Inputs& inputs) const;
  [[nodiscard]] nb::object new_lazy(nb::handle storage, nb::handle root, nb::handle value,
                                    nb::handle steps) const;

  const PyTorch& (*torch_)();
  nb::object lazy_type_;
  nb::object storage_type_;
  nb::object describe_;
};

}  // namespace ropejit::python
