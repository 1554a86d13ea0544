#pragma once

#include <cstdint>
#include <vector>

#include "generator/spec.hpp"
#include "ropejit/model.hpp"

namespace ropejit::cli {

struct ModelCall {
  /// Whether a job will make the call, the surest first.
  enum class Likelihood : std::uint8_t { asked_for, recorded, possible };

  Operation operation;
  std::vector<std::int64_t> heads;  ///< Of q and k; empty where the config does not say.
  Likelihood likelihood = Likelihood::possible;
};

/// The distinct operations that the Python package's `Rope` and `patch` run in the forward of a
/// model whose activations have one of `dtypes`.
std::vector<ModelCall> model_calls(const ModelDescription& model, const std::vector<DType>& dtypes,
                                   bool autocast);

/// Of those, what `patch` was seen to run with no options. Throws `Error` where that is not known.
std::vector<ModelCall> patch_calls(const ModelDescription& model, const std::vector<DType>& dtypes,
                                   bool autocast);

/// The same for inference engines, whose calls have v or a latent too. Outputs are plain.
std::vector<ModelCall> serving_calls(const ModelDescription& model,
                                     const std::vector<DType>& dtypes, bool autocast);

/// The same for `Rope.shift`, on caches of the activations' type.
std::vector<ModelCall> shift_calls(const ModelDescription& model, const std::vector<DType>& dtypes);

}  // namespace ropejit::cli
