#include "models/norm.hpp"

#include <algorithm>
#include <string>
#include <vector>

#include "base/fail.hpp"
#include "base/names.hpp"
#include "generator/words.hpp"

namespace ropejit::models {
namespace {

template <class Enum, class Names>
bool choose(const Names& names, const std::string& word, Enum& choice) {
  const std::optional<Enum> found = find_named<Enum>(names, word);
  choice = found.value_or(choice);
  return found.has_value();
}

/// families.jsonc lists the words.
ModelNorm from_words(const Field& trait) {
  ModelNorm own{.weight = true};
  for (const Field& each : trait.is_list() ? trait.elements() : std::vector{trait}) {
    const std::string word = each.text_or("none");
    if (word == "after") {
      own.norm.after_rotation = true;
    } else if (word == "weightless") {
      own.weight = false;
    } else if (word == "bias") {
      own.bias = true;
    } else if (word == "head_weights") {
      own.head_weights = true;
    } else if (!choose(kNormNames, word, own.norm.scope) &&
               !choose(kNormKindNames, word, own.norm.kind)) {
      refuse("{} is '{}', which is no word for a norm", each.name(), word);
    }
  }
  return own;
}

}  // namespace

void read_norm(RopeDescription& rope, const Fields& fields) {
  const Field choices = fields["@norms"];
  ModelNorm own = from_words(choices ? choices[fields.find_derivable({"qk_norm"}).text_or("")]
                                     : fields["@norm"]);
  Norm& norm = own.norm;
  if (norm.scope == NormScope::none) return;
  const Field epsilon = fields.find({"@epsilon", "eps", "rms_norm_eps"});
  if (epsilon.number() < 0) {
    refuse("{} is {}, but must not be negative", epsilon.name(), epsilon.number());
  }
  norm.epsilon = epsilon.number();
  norm.weight_offset = fields["@norm_offset"].number_or(0);
  rope.qk_norm = own;
}

}  // namespace ropejit::models
