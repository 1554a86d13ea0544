#include <fmt/format.h>

#include <numeric>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "cli/commands.hpp"
#include "cli/kernel_options.hpp"
#include "cli/machine.hpp"
#include "cli/model_options.hpp"
#include "cli/process.hpp"
#include "cli/spelling.hpp"
#include "cli/tuning_cases.hpp"
#include "cli/workload_options.hpp"
#include "generator/name.hpp"
#include "measure/search.hpp"

namespace ropejit::cli {
namespace {

constexpr const char* kUsualBudget = "60s";

SearchSpace search_space(const Arguments& arguments) {
  SearchSpace space{given_heads_per_thread(arguments), given_hints(arguments)};
  for (const std::int64_t size : arguments.integers("block-size", 32, kMaxBlockSize)) {
    if (size % 32 != 0) misuse("--block-size is {}, but must be a multiple of 32", size);
    space.block_sizes.push_back(static_cast<int>(size));
  }
  return space;
}

Json candidate_row(const Workload& workload, const Experiment& experiment,
                   const SearchResult& result, std::size_t index) {
  constexpr std::array kOutcomeWords{"right", "WRONG", "slows reader"};
  const Candidate& candidate = result.candidates[index];
  const Setting& setting = candidate.setting;
  const Operation& op = experiment.plan().operation;
  const bool timed = candidate.outcome != Candidate::Outcome::wrong;
  const auto if_timed = [&](double value) { return timed ? Json(value) : Json(); };
  return {{"workload", workload.name},
          {"tokens", workload.tokens},
          {"bytes", experiment.bytes()},
          {"layout", experiment.plan().regime.layout_class()},
          {"kernel", name_of(Spec{op, setting.knobs})},
          {"heads_per_thread", setting.knobs.heads_per_thread},
          {"hints", name_of(setting.knobs.hints)},
          {"small", setting.knobs.small},
          {"block_size", setting.block_size},
          {"dependent_launch", setting.dependent_launch},
          {"lookahead", setting.lookahead},
          {"time_us", if_timed(candidate.time.microseconds)},
          {"spread", if_timed(candidate.time.spread)},
          {"copy_ratio", if_timed(candidate.copy.microseconds / candidate.time.microseconds)},
          {"default", index == 0},
          {"winner", timed && result.decided && index == result.winner},
          {"status", kOutcomeWords[static_cast<std::size_t>(candidate.outcome)]}};
}

/// One run of the command: cases in, rows and tuning records out.
class Tuning {
 public:
  Tuning(const Arguments& arguments, Engine& engine)
      : engine_(engine),
        space_(search_space(arguments)),
        device_(device_of(arguments)),
        style_(style_of(arguments)) {}

  void run(const Workload& workload, const SearchLimits& limits) {
    Experiment experiment(engine_, workload, device_);
    if (experiment.plan().operation != workload.operation) {
      refuse("these tensors take another kernel, {}; change --heads or --layout",
             name_of(experiment.plan().operation));
    }
    if (!space_.heads_per_thread.empty() &&
        !schedule_of(workload.operation).takes_any_heads_per_thread()) {
      log_line("{} keeps its heads per thread, since another count would change its results",
               workload.name);
    }
    const SearchResult result = search(experiment, space_, limits);
    show_progress("");
    if (!result.decided) skipped.push_back(&workload);
    report(workload, experiment, result);
    if (!result.complete) ++cut_short;
    if (!result.changes_record) return;
    engine_.gpu_side().tuner.adopt(
        experiment.plan(), experiment.gpu(),
        launcher_of(experiment, result.candidates[result.winner].setting));
    ++stored;
  }

  [[nodiscard]] Table table() const {
    return {style_,
            {{"heads_per_thread", "heads/thread", 0},
             {"hints", "hints"},
             {"small", "small"},
             {"block_size", "block", 0},
             {"dependent_launch", "dependent"},
             {"lookahead", "ahead (%)"},
             {"time_us", "time (us)", 2},
             {"spread", "spread", 3},
             {"copy_ratio", "copy ratio", 3},
             {"status", "result"},
             {"mark", "choice"}}};
  }

  Json rows = Json::array();
  std::vector<const Workload*> skipped;  ///< Cases in which no two settings were compared.
  std::size_t stored = 0, cut_short = 0;
  bool failed = false;

 private:
  void report(const Workload& workload, const Experiment& experiment, const SearchResult& result) {
    Json shown = Json::array();
    for (std::size_t i = 0; i < result.candidates.size(); ++i) {
      Json row = candidate_row(workload, experiment, result, i);
      if (result.candidates[i].outcome == Candidate::Outcome::wrong) {
        log_line("{} is wrong: {}", row["kernel"].get<std::string>(), result.candidates[i].fault);
        failed = true;
      }
      rows.push_back(row);
      if (i == result.winner) row["mark"] = "winner";
      if (i == 0) row["mark"] = "default";
      shown.push_back(row);
    }
    if (style_ != Style::text) return;
    fmt::print("{}, {} ({}, {})\n", workload.name, counted(workload.tokens, "token"),
               bytes_text(experiment.bytes()), experiment.plan().regime.layout_class());
    table().add_all(shown);
    fmt::print("\n");
  }

  Engine& engine_;
  SearchSpace space_;
  int device_;
  Style style_;
};

/// What a case costs to check and time: mostly its bytes, but never nothing.
double cost_of(const Workload& workload) {
  constexpr double kLeastElements = 4e6;
  const double heads = std::reduce(workload.heads.begin(), workload.heads.end(), 0.0);
  return kLeastElements + heads * static_cast<double>(workload.batch * workload.tokens) *
                              workload.operation.tensors[0].channels.head_dim;
}

/// A row for each subject, with the token counts that it lacks.
Json skipped_rows(const std::vector<const Workload*>& cases) {
  Json rows = Json::array();
  for (const Workload* workload : cases) {
    if (rows.empty() || rows.back()["workload"] != workload->name)
      rows.push_back({{"workload", workload->name}, {"tokens", Json::array()}});
    rows.back()["tokens"].push_back(workload->tokens);
  }
  return rows;
}

int run_tune(const Arguments& arguments) {
  const Stopwatch watch;
  const double budget_ms =
      1000 * read_seconds("budget", arguments.text("budget").value_or(kUsualBudget), 1);
  const std::vector<Workload> cases = tuning_cases(arguments);
  Options options = engine_options(arguments);
  options.tune = false;  // The search stands in for the runtime's own.
  Engine engine(options);
  Tuning tuning(arguments, engine);
  const std::filesystem::path directory = required_cache_dir(options);
  Json document = machine_report(engine, device_of(arguments));

  catch_interrupts();
  const auto must_stop = [&] { return interrupted() || watch.milliseconds() >= budget_ms; };
  double cost_left = 0.0;
  for (const Workload& workload : cases) cost_left += cost_of(workload);
  for (std::size_t i = 0; i < cases.size(); ++i) {
    const Workload& workload = cases[i];
    if (interrupted() || (i > 0 && must_stop())) {
      tuning.skipped.push_back(&workload);
      continue;
    }
    const double now = watch.milliseconds();
    const double deadline = now + (budget_ms - now) * cost_of(workload) / cost_left;
    cost_left -= cost_of(workload);
    show_progress(fmt::format("[{}/{}] {} tokens of {}", i + 1, cases.size(), workload.tokens,
                              workload.name));
    try {
      tuning.run(workload, {must_stop, [&] { return watch.milliseconds() >= deadline; }});
    } catch (const std::exception& error) {
      show_progress("");
      log_line("{} at {}: {}", workload.name, counted(workload.tokens, "token"), error.what());
      tuning.failed = true;
    }
  }

  const bool complete = tuning.skipped.empty() && tuning.cut_short == 0;
  const Json skipped = skipped_rows(tuning.skipped);
  if (style_of(arguments) != Style::text) {
    Table table = tuning.table();
    table.add_all(tuning.rows);
    document.update({{"command", "tune"},
                     {"complete", complete},
                     {"stored", tuning.stored},
                     {"skipped", skipped}});
    table.finish(document);
  }
  for (const Json& row : skipped) {
    log_line("skipped: {} with --tokens {}", row["workload"].get<std::string>(),
             fmt::join(row["tokens"].get<std::vector<std::int64_t>>(), ","));
  }
  log_line("{} of {} in {:.1f} s; {} stored in {}", cases.size() - tuning.skipped.size(),
           counted(cases.size(), "case"), watch.milliseconds() / 1000,
           counted(tuning.stored, "winner"), directory.string());
  if (!complete && !interrupted()) log_line("a larger --budget would try more");
  return tuning.failed ? kFailure : kSuccess;
}

}  // namespace

Command tune_command() {
  return {
      .name = "tune",
      .summary = "search block sizes and compiled-in knobs, and store the winners",
      .operands = "[WORKLOAD...]",
      .most_operands = kAnyNumber,
      .about =
          "Checks and times candidates for a workload, a model or a kernel, at each token\n"
          "count. The winner is stored, and the runtime uses it from then on. The default\n"
          "wins unless another is clearly faster. All sizes share the budget, and the calls\n"
          "that a model is known to make come first. Ctrl-C keeps what is finished. The knob\n"
          "options take the lists of values to try.",
      .examples =
          "rope-jit tune wan-causal --budget 20s\n"
          "rope-jit tune --model config.json --tokens 1..8192 --budget 5m --json > sweep.json\n"
          "rope-jit tune --head-dim 64 --positions ids --heads 32,8 --in-place --tokens 1,64,4096",
      .options = with_kernel_options(
          {{"Options",
            {{"tokens", "LIST",
              "counts, and ranges that double (default: a workload's own, else 1..16384)"},
             {"budget", "TIME", "for the whole run: 90s, 5m (default: 60s)"},
             {"backward", nullptr, "also tune the backward pass"},
             {"block-size", "LIST", "threads to try (default: 64,128,256,512)"},
             kDeviceOption,
             kCacheDirOption,
             kJsonOption,
             kCsvOption}},
           tensor_options(),
           model_options()}),
      .run = run_tune};
}

}  // namespace ropejit::cli
