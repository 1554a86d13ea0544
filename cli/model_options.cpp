#include "cli/model_options.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "cli/kernel_options.hpp"
#include "cli/spelling.hpp"
#include "models/rope.hpp"

namespace ropejit::cli {
namespace {

RopeOptions corrections(const Arguments& arguments) {
  RopeOptions options{.model_type = arguments.text("model-type").value_or(""),
                      .head_dim = arguments.integer("head-dim", 2, kMaxHeadDim),
                      .rotary_dim = arguments.integer("rotary-dim", 2, kMaxHeadDim),
                      .rotary_offset = arguments.integer("rotary-offset", 0, kMaxHeadDim - 2),
                      .scaling = arguments.text("scaling").value_or("")};
  const std::vector<Pairing> pairings = given_pairings(arguments);
  if (pairings.size() > 1) misuse("--pairing is a list, but a model has one");
  if (!pairings.empty()) options.pairing = pairings[0];
  if (const auto theta = arguments.text("theta")) options.theta = read_real("theta", *theta);
  options.split = given_split(arguments);
  if (arguments.has("round-robin")) options.axis_order = AxisOrder::round_robin;
  if (const auto ladder = arguments.text("ladder")) {
    options.ladder = read_choice<Ladder>("ladder", *ladder, models::kLadderNames);
  }
  return options;
}

std::vector<DType> model_dtypes(const Arguments& arguments, const ModelDescription& model) {
  std::vector<DType> dtypes;
  for (const std::string& word : arguments.list("dtype")) {
    dtypes.push_back(read_dtype("dtype", word, kInputTypes));
  }
  if (!dtypes.empty()) return dtypes;
  const std::optional<DType> stated = model.ropes[0].dtype;
  if (stated && kInputTypes.has(*stated)) return {*stated};
  log_line("the config names no dtype, so this is for bf16; choose with --dtype");
  return {DType::bf16};
}

/// Adds the calls with the outputs that the options name. Not every call can have each: a head may
/// be too wide for a dynamic scale. It is an error only if none can.
void add_with_outputs(const std::vector<ModelCall>& plain, const Arguments& arguments,
                      std::vector<ModelCall>& calls) {
  std::vector<std::string> refusals;  // By combination of options; empty once a call has it.
  for (const ModelCall& call : plain) {
    const std::vector<Operation> ops = with_given_outputs(call.operation, arguments);
    const bool first = refusals.empty();
    refusals.resize(ops.size());
    for (std::size_t i = 0; i < ops.size(); ++i) {
      try {
        validate(Spec{ops[i]});
        refusals[i].clear();
        if (std::ranges::count(calls, ops[i], &ModelCall::operation) == 0)
          calls.push_back({ops[i], call.heads, ModelCall::Likelihood::asked_for});
      } catch (const Error& error) {
        if (first) refusals[i] = error.what();
      }
    }
  }
  for (const std::string& refusal : refusals) {
    if (!refusal.empty()) misuse("{}", refusal);
  }
}

void add_with_weights(std::vector<ModelCall>& calls, const Arguments& arguments) {
  for (const ModelCall& call : std::vector(calls)) {
    for (const Operation& op : with_given_weights(call.operation, arguments)) {
      if (std::ranges::count(calls, op, &ModelCall::operation) == 0)
        calls.push_back({op, call.heads, call.likelihood});
    }
  }
}

}  // namespace

OptionGroup config_options() {
  return {"What a config lacks",
          {{"model-type", "TYPE", "read it as one of this known type"},
           {"theta", "X", "the base of the frequencies"},
           {"scaling", "JSON", R"(none, or an object such as {"rope_type":"linear","factor":4})"},
           {"ladder", "KIND", "frequencies across axes: shared, per_axis or dealt"}}};
}

OptionGroup model_options() {
  OptionGroup group{
      "Model",
      {{"model", "PATH",
        "a config.json or its folder: all that Rope and patch run for it. --dtype and the options "
        "for channels and axes override the config"},
       {"only-patch", nullptr, "only what patch(model) runs, which is far less"},
       {"autocast", nullptr, "the model also runs with fp32 weights under autocast to --dtype"},
       {"serving", nullptr,
        "also the calls of inference engines. --slots, --out-dtype and the other options for "
        "outputs imply it, and say how those calls store their results"}}};
  for (Option option : config_options().options) {
    option.rare = true;
    group.options.push_back(option);
  }
  return group;
}

ModelDescription read_given_model(const std::string& path, const Arguments& arguments) {
  ModelDescription model = read_model(path, corrections(arguments));
  for (const UnsupportedRope& rope : model.unsupported) {
    log_line("{} is not supported: {}", rope.name, rope.reason);
  }
  return model;
}

bool goes_with_model(std::string_view option) {
  return option == "dtype" || option == "weight-dtype" || option == "shift" ||
         std::ranges::count(kOutputOptions, option) != 0;
}

std::vector<ModelCall> chosen_model_calls(const Arguments& arguments) {
  const std::optional<std::string> path = arguments.path("model");
  if (!path) {
    const std::vector<std::string> stray = arguments.given(model_options());
    if (!stray.empty()) misuse("--{} needs --model", stray[0]);
    return {};
  }
  std::vector<std::string> allowed = arguments.given(shape_options());
  for (const std::string& name : arguments.given(kernel_options())) {
    if (goes_with_model(name)) allowed.push_back(name);
  }
  refuse_description(arguments, "--model", allowed);
  const ModelDescription model = read_given_model(*path, arguments);
  const std::vector<DType> dtypes = model_dtypes(arguments, model);
  const auto given = [&](const char* option) { return arguments.has(option); };
  std::vector<ModelCall> calls =
      (given("only-patch") ? patch_calls : model_calls)(model, dtypes, given("autocast"));
  if (given("serving") || std::ranges::any_of(kOutputOptions, given))
    add_with_outputs(serving_calls(model, dtypes, given("autocast")), arguments, calls);
  if (given("shift")) add_with_outputs(shift_calls(model, dtypes), arguments, calls);
  add_with_weights(calls, arguments);
  return calls;
}

}  // namespace ropejit::cli
