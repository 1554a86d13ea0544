ropejit_module(runtime
  SOURCES
    cuda/driver.cpp cuda/kernel_chain.cpp cuda/nvrtc.cpp cuda/resources.cpp cuda/signal_shield.cpp
    cuda/timer.cpp
    host/locate.cpp host/reference.cpp host/reference_scales.cpp host/rows.cpp host/scalar.cpp
    host/team.cpp
    validate/arguments.cpp validate/bounds.cpp validate/coefficients.cpp validate/column_check.cpp
    validate/index_check.cpp validate/memory_check.cpp validate/norm.cpp validate/operands.cpp
    validate/overlap.cpp validate/positions.cpp validate/resolve.cpp validate/scales.cpp
    validate/shift.cpp validate/slots.cpp
    plan/geometry.cpp plan/launches.cpp plan/plan.cpp plan/walk.cpp
    load/builder.cpp load/kernels.cpp load/stock.cpp
    tune/rehearsal.cpp tune/tuner.cpp
    launch/launcher.cpp
    engine.cpp options.cpp runtime.cpp shift.cpp
  LINKS ropejit_cache ropejit_generator ropejit_cuda_headers ${CMAKE_DL_LIBS})
target_compile_definitions(ropejit_runtime PRIVATE ROPEJIT_VERSION="${PROJECT_VERSION}")
# Stepwise rounding has no fused multiply-add, on any CPU.
set_source_files_properties(host/rows.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

# A source build also looks for NVRTC beside the header that it was built with. A wheel moves.
if(NOT SKBUILD)
  get_filename_component(nvrtc_dir ${ROPEJIT_nvrtc_INCLUDE}/../lib ABSOLUTE)
  target_compile_definitions(ropejit_runtime PRIVATE ROPEJIT_NVRTC_DIR="${nvrtc_dir}")
endif()
