ropejit_module(measure
  SOURCES
    experiment.cpp latency.cpp make_coefficients.cpp make_operands.cpp make_positions.cpp
    sample.cpp search.cpp staging.cpp sweep.cpp verdict.cpp workload.cpp
  LINKS ropejit_engine)
ropejit_embed(ropejit_measure workloads.inc bench/workloads.json)
