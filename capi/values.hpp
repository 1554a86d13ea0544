#pragma once

#include "request/translate.hpp"
#include "ropejit/ropejit.h"

// The structs of ropejit.h as calls. All throw `Error`, and none allocates otherwise.

namespace ropejit::capi {

/// Refuses the keywords by which Python asks for outputs, which C passes itself.
Key option_named(std::string_view name);

Call call_of(const RopejitCall& call);

/// Whether the call has the option "by".
bool is_shift(const RopejitCall& call);

/// This one allocates its list of layers.
Shift shift_of(const RopejitCall& call);

/// Null gives a tensor that is not given.
Tensor workspace_of(const DLTensor* workspace);

/// Only the shapes of its inputs and its norm are meaningful.
Call without_outputs(const RopejitCall& call);

Backward backward_of(const RopejitCall& forward, const RopejitGradients& gradients);

}  // namespace ropejit::capi
