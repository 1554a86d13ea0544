#pragma once

#include <string>
#include <vector>

#include "cli/arguments.hpp"
#include "cli/model_kernels.hpp"
#include "ropejit/model.hpp"

namespace ropejit::cli {

/// With `shape_options`, these supply what a config lacks or has wrong.
OptionGroup config_options();

/// --model and --autocast, then `config_options`.
OptionGroup model_options();

/// Reads the config at `path`, and warns of the RoPEs that it cannot describe.
ModelDescription read_given_model(const std::string& path, const Arguments& arguments);

/// Whether --model leaves this one of `kernel_options` to the user.
bool goes_with_model(std::string_view option);

/// The forward calls of the model that --model names. Without it, none.
std::vector<ModelCall> chosen_model_calls(const Arguments& arguments);

}  // namespace ropejit::cli
