ropejit_test(models
  SOURCES config_text_test.cpp families_test.cpp frequencies_test.cpp model_test.cpp
          params_test.cpp recognise_test.cpp unread_test.cpp
  LINKS ropejit_models)
