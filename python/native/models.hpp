#pragma once

#include <nanobind/nanobind.h>

/// Adds the reader of model descriptions to the extension.
void bind_models(nanobind::module_& module);
