#include "python/native/models.hpp"

void bind_models(nanobind::module_& /*module*/) {}
