ropejit_module(models
  SOURCES agreement.cpp cases.cpp config_text.cpp families.cpp fields.cpp frequencies.cpp grid.cpp
          keys.cpp layers.cpp model.cpp norm.cpp recognise.cpp report.cpp rope.cpp scaling.cpp
          towers.cpp unread.cpp validate.cpp
  LINKS nlohmann_json::nlohmann_json)
ropejit_embed(ropejit_models families.inc models/families.jsonc models/derived/checked.jsonc
  models/derived/diffusers.jsonc models/derived/kernels.jsonc
  models/derived/transformers.jsonc models/derived/wrappers.jsonc)
