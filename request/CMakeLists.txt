ropejit_module(request SOURCES operands.cpp outputs.cpp plain.cpp reader.cpp request.cpp shift.cpp translate.cpp)
