set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS families.jsonc)
file(READ families.jsonc families)
file(CONFIGURE OUTPUT families.inc CONTENT "R\"jsonc(@families@)jsonc\"\n" @ONLY)

ropejit_module(models
  SOURCES config_text.cpp families.cpp fields.cpp frequencies.cpp model.cpp report.cpp rope.cpp
          scaling.cpp validate.cpp
  LINKS nlohmann_json::nlohmann_json)
target_include_directories(ropejit_models PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
