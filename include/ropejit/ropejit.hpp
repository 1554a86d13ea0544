#pragma once

// Everything that rope-jit offers to C++.

#include "ropejit/call.hpp"
#include "ropejit/error.hpp"
#include "ropejit/model.hpp"
#include "ropejit/runtime.hpp"
#include "ropejit/shift.hpp"
