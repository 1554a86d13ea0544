#include "models/scaling.hpp"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include <fmt/ranges.h>

#include "base/fail.hpp"
#include "base/names.hpp"
#include "models/option.hpp"

namespace ropejit::models {
namespace {

constexpr const char* kOriginalLength = "original_max_position_embeddings";
constexpr const char* kLongestLength = "max_position_embeddings";

struct Lengths {
  Field trained;  // Before the context was extended.
  Field longest;  // After it was extended. Dynamic scaling begins at this length.
};

Scaling::Kind scaling_kind(const Field& parameters, const Field& aliases) {
  const Field type = scaling_type(parameters);
  if (!type && parameters["factor"]) {
    refuse("{} has a factor but no rope_type; add one, or pass {}", parameters.name(),
           option("scaling"));
  }
  const std::string given = type.text_or("default");
  const std::string name = usual_scaling_name(aliases[given].text_or(given));
  if (given == "mrope" && !aliases[given] && !parameters["mrope_section"]) {
    refuse("{} is \"mrope\", but {} is missing; add it, or pass {} and {}", type.name(),
           parameters["mrope_section"].name(), option("split"), option("scaling"));
  }
  const auto known = find_named<Scaling::Kind>(kScalingNames, name);
  if (!known) {
    fail(ErrorCode::unsupported, "{} is {}, an unknown scaling; pass one of {} with {}, or {}",
         type.name(), shown(given), fmt::join(kScalingNames, ", "), option("scaling"), kTryPatch);
  }
  return *known;
}

Field required(const Field& field) {
  if (!field) {
    refuse("{} is missing; add it, or pass the whole scaling with {}", field.name(),
           option("scaling"));
  }
  return field;
}

double context_factor(const Field& parameters, const Lengths& lengths) {
  if (!parameters["factor"] && lengths.longest) {
    return static_cast<double>(lengths.longest.integer()) /
           static_cast<double>(lengths.trained.integer());
  }
  return required(parameters["factor"]).number();
}

// transformers takes a 0 in these fields to mean "not given".
double nonzero_or(const Field& field, double fallback) {
  const double value = field.number_or(0);
  return value != 0 ? value : fallback;
}

double yarn_scale(const Field& parameters, const Fields& fields, double factor) {
  const auto gain = [&](double weight) {
    return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
  };
  const Field unrecorded = parameters.recorded_in(nullptr);
  const double mscale = unrecorded["mscale"].number_or(0);
  const double all_dim = unrecorded["mscale_all_dim"].number_or(0);
  const double ratio = gain(mscale != 0 ? mscale : 1) / gain(all_dim);
  // Parameters that are keyed by layer type are taken as they stand.
  const bool keyed = parameters.name().ends_with("." + fields["@name"].text_or(""));
  // A rope_type that begins with "deepseek" means DeepSeek's own code. There, mscale and
  // mscale_all_dim each count without the other.
  const bool counts =
      (mscale != 0 && all_dim != 0) || scaling_type(unrecorded).text_or("").starts_with("deepseek");
  const double scale = parameters["attention_factor"]
                           .otherwise(keyed ? Field() : fields["@yarn_scale"])
                           .number_or(counts ? ratio : gain(1));
  // transformers ignores either of them without the other, and both beside attention_factor.
  if (std::abs(ratio - scale) <= 1e-6 * scale) {
    parameters["mscale"].record();
    parameters["mscale_all_dim"].record();
  }
  return scale;
}

void read_yarn(Scaling& scaling, const Field& parameters, const Fields& fields) {
  scaling.beta_fast = nonzero_or(parameters["beta_fast"], scaling.beta_fast);
  scaling.beta_slow = nonzero_or(parameters["beta_slow"], scaling.beta_slow);
  scaling.truncate = parameters["truncate"].flag_or(true);
  scaling.scale = yarn_scale(parameters, fields, scaling.factor);
}

std::vector<double> pair_factors(const Field& list) {
  std::vector<double> factors;
  for (const Field& factor : required(list).elements()) factors.push_back(factor.number());
  return factors;
}

void read_longrope(Scaling& scaling, const Field& parameters, const Lengths& lengths) {
  scaling.short_factor = pair_factors(parameters["short_factor"]);
  scaling.long_factor = pair_factors(parameters["long_factor"]);
  const auto scale = [&](const char* name) {
    if (const Field given = parameters[name].otherwise(parameters["attention_factor"])) {
      return given.number();
    }
    const double factor = context_factor(parameters, lengths);
    const auto trained = static_cast<double>(scaling.original_length);
    return factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(trained));
  };
  scaling.scale = scale("short_mscale");
  scaling.long_scale = scale("long_mscale");
}

Scaling read_kind(Scaling::Kind kind, const Field& parameters, const Lengths& lengths,
                  const Fields& fields) {
  const auto length = [&](const Field& field) {
    return required(field.otherwise(parameters[kOriginalLength])).integer();
  };
  Scaling scaling{.kind = kind};
  switch (kind) {
    case Scaling::Kind::none:
      break;
    case Scaling::Kind::linear:
      scaling.factor = required(parameters["factor"]).number();
      break;
    case Scaling::Kind::dynamic:
      scaling.factor = required(parameters["factor"]).number();
      scaling.original_length = length(lengths.longest);
      break;
    case Scaling::Kind::yarn:
      scaling.original_length = length(lengths.trained);
      scaling.factor = context_factor(parameters, lengths);
      read_yarn(scaling, parameters, fields);
      break;
    case Scaling::Kind::llama3:
      scaling.original_length = length(lengths.trained);
      scaling.factor = required(parameters["factor"]).number();
      scaling.low_freq_factor = required(parameters["low_freq_factor"]).number();
      scaling.high_freq_factor = required(parameters["high_freq_factor"]).number();
      break;
    case Scaling::Kind::longrope:
      scaling.original_length = length(lengths.trained);
      read_longrope(scaling, parameters, lengths);
      break;
    case Scaling::Kind::proportional:
      scaling.factor = parameters["factor"].number_or(1);
      scaling.turning_fraction = parameters["partial_rotary_factor"]
                                     .otherwise(fields["partial_rotary_factor"])
                                     .otherwise(fields.config()["partial_rotary_factor"])
                                     .number_or(1);
      break;
  }
  return scaling;
}

}  // namespace

Field scaling_type(const Field& parameters) {
  return parameters["rope_type"].otherwise(parameters["type"]);
}

std::string usual_scaling_name(const std::string& name) {
  if (name == "default" || name == "mrope") return "none";
  if (name == "deepseek_yarn" || name == "deepseek_llama_scaling") return "yarn";
  if (name == "ntk") return "linear";  // `read_rope` also raises theta for it.
  return name == "su" ? "longrope" : name;
}

Scaling read_scaling(const Field& parameters, const Fields& fields) {
  const Field longest = fields[kLongestLength];
  // As in transformers, a trained length at the top level wins: Phi-3 keeps it there.
  const Field trained =
      fields[kOriginalLength].otherwise(parameters[kOriginalLength]).otherwise(longest);
  return read_kind(scaling_kind(parameters, fields["@scalings"]), parameters,
                   {.trained = trained, .longest = longest}, fields);
}

Json parse_scaling(std::string_view text) {
  if (text.empty()) return nullptr;
  const bool bare_name = text.find('{') == std::string_view::npos;
  return bare_name ? Json{{"rope_type", std::string(text)}} : parse_object(text, "scaling");
}

Scaling read_given_scaling(const Field& parameters, const Fields& fields) {
  const Scaling::Kind kind = scaling_kind(parameters, {});
  const Field own = parameters[kOriginalLength];
  const Field longest = (kind == Scaling::Kind::dynamic ? own : Field())
                            .otherwise(parameters[kLongestLength])
                            .otherwise(fields[kLongestLength]);
  const Field trained = own.otherwise(fields[kOriginalLength]).otherwise(longest);
  return read_kind(kind, parameters, {.trained = trained, .longest = longest}, fields);
}

}  // namespace ropejit::models
