#pragma once

#include "types/bf16.cuh"
#include "types/fp16.cuh"
#include "types/fp32.cuh"
#include "types/fp64.cuh"
#include "types/fp8.cuh"
#include "types/int8.cuh"
