#include <fmt/format.h>

#include <algorithm>

#include "base/log.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/kernel_options.hpp"
#include "cli/machine.hpp"
#include "cli/model_options.hpp"
#include "cli/process.hpp"
#include "cli/spelling.hpp"
#include "cli/workload_options.hpp"
#include "generator/name.hpp"
#include "measure/experiment.hpp"
#include "measure/latency.hpp"
#include "measure/search.hpp"
#include "measure/sweep.hpp"

namespace ropejit::cli {
namespace {

// Below this, the launch counts for more than the memory.
constexpr std::int64_t kLargeBytes = 25'000'000;

std::string group_of(const std::string& name) { return std::string(split_text(name, '/')[0]); }

/// Each of `wanted` is a group or a case.
std::vector<Workload> sweep_cases(const std::vector<std::string>& wanted) {
  std::vector<Workload> all = sweep_workloads();
  if (wanted.empty()) return all;
  std::vector<Workload> chosen;
  for (const std::string& name : wanted) {
    const std::size_t before = chosen.size();
    std::vector<std::string> known;
    for (const Workload& workload : all) {
      if (workload.name == name || group_of(workload.name) == name) chosen.push_back(workload);
      known.insert(known.end(), {group_of(workload.name), workload.name});
    }
    if (chosen.size() == before) {
      misuse("the sweep has no group or case '{}'; did you mean {}?", name, nearest(name, known));
    }
  }
  return chosen;
}

/// What only --model takes.
std::vector<OptionGroup> model_groups() {
  OptionGroup kernel{"Kernel", {}};
  for (const Option& option : kernel_options().options) {
    if (goes_with_model(option.name)) kernel.options.push_back(option);
  }
  std::vector<OptionGroup> groups{model_options(), one_shape_options("Tensors, with --model"),
                                  shape_options(), kernel};
  for (OptionGroup& group : std::span(groups).subspan(2)) {
    for (Option& option : group.options) option.rare = true;
  }
  return groups;
}

std::vector<Workload> model_workloads(const Arguments& arguments) {
  if (!arguments.operands().empty())
    misuse("'{}' names a workload, which does not go with --model", arguments.operands()[0]);
  std::vector<Workload> workloads;
  for (const ModelCall& call : chosen_model_calls(arguments))
    workloads.push_back(shaped_workload(call.operation, call.heads, arguments));
  return workloads;
}

std::vector<Workload> bench_workloads(const Arguments& arguments) {
  arguments.allow_one_of({"model", "sweep"});
  if (arguments.has("model")) return model_workloads(arguments);
  for (const OptionGroup& group : model_groups()) {
    for (const std::string& name : arguments.given(group)) misuse("--{} needs --model", name);
  }
  std::vector<std::string> names = arguments.operands();
  if (arguments.has("sweep")) return sweep_cases(names);
  if (names.empty() && arguments.has("latency")) names = {"wan-causal", "decode"};
  if (names.empty()) return named_workloads();
  std::vector<Workload> chosen;
  chosen.reserve(names.size());
  for (const std::string& name : names)
    chosen.push_back(as_usage([&] { return workload_named(name); }));
  return chosen;
}

Json target_of(const Workload& workload) {
  return workload.target > 0 ? Json(workload.target) : Json();
}

void list_workloads(const std::vector<Workload>& workloads, Style style) {
  Json rows = Json::array();
  for (const Workload& workload : workloads) {
    // These lead, since CSV columns keep their places.
    Json row{{"workload", workload.name},
             {"about", {}},
             {"batch", {}},
             {"tokens", {}},
             {"heads", {}},
             {"target", {}},
             {"kernel", {}}};
    row.update(fields_of(workload));
    row["target"] = target_of(workload);
    rows.push_back(row);
  }
  Table table(style, {{"workload", "workload"},
                      {"batch", "batch", 0},
                      {"tokens", "tokens", 0},
                      {"heads", "heads"},
                      {"target", "target", 2},
                      {"about", "about"}});
  table.add_all(rows);
  table.finish(Json::object(), "workloads");
}

Json verdict_fields(const Verdict& verdict) {
  Json fields{{"error", verdict.largest_error},
              {"share_of_bound", verdict.share_of_bound},
              {"status", verdict.passed() ? "right" : "WRONG"}};
  if (!verdict.passed()) fields["reason"] = verdict.first_fault;
  return fields;
}

Json measure_speed(Engine& engine, const Workload& workload, int device) {
  const Benchmark result = benchmark(engine, workload, device);
  Json row{{"kernel", result.kernel},
           {"block_size", result.block_size},
           {"bytes", result.bytes},
           {"counts_table", workload.count_table},
           {"time_us", result.time.microseconds},
           {"spread", result.time.spread},
           {"copy_us", result.copy.microseconds},
           {"gb_per_s", result.gigabytes_per_second()},
           {"copy_ratio", result.copy_ratio()},
           {"target", target_of(workload)},
           {"met", result.copy_ratio() >= workload.target}};
  row.update(verdict_fields(result.verdict));
  return row;
}

Json measure_reader(Engine& engine, const Workload& workload, int device) {
  if (!has_reader(workload.operation)) return {{"status", "no reader"}};
  Experiment experiment(engine, workload, device);
  const Launcher usual = experiment.usual_launcher();
  const Knobs knobs = usual.kernel->spec.knobs;
  const Verdict verdict = experiment.verify(usual);
  Launcher unhinted = usual;
  unhinted.kernel =
      experiment.launcher({knobs.heads_per_thread, CacheHints::none, knobs.small}).kernel;
  const std::vector<Timing> timings = experiment.time_with_reader({usual, unhinted});
  Json row{{"kernel", name_of(usual.kernel->spec)},
           {"hints", name_of(knobs.hints)},
           {"hinted_us", timings[0].microseconds},
           {"unhinted_us", timings[1].microseconds},
           {"speedup", timings[1].microseconds / timings[0].microseconds},
           {"met", !clearly_faster(timings[1], timings[0])}};
  row.update(verdict_fields(verdict));
  return row;
}

/// Each half has a process of its own, as a user's first call does.
Json measure_first_calls(Options options, const std::filesystem::path& empty_cache,
                         const Workload& workload, int device) {
  options.cache_dir = empty_cache;
  options.read_only_caches.clear();
  const auto measure = [&] {
    const Latency latency = measure_latency(options, workload, device);
    return Json{{"first_call_ms", latency.first_call_ms},
                {"compiles", latency.first_call.compiles},
                {"warm_call_us", latency.warm_call_us},
                {"bare_launch_us", latency.bare_launch_us},
                {"overhead_us", latency.warm_call_us - latency.bare_launch_us}};
  };
  const Json cold = run_isolated(measure);
  Json row{{"cold_first_call_ms", cold["first_call_ms"]}, {"cold_compiles", cold["compiles"]}};
  row.update(run_isolated(measure));
  return row;
}

std::vector<Column> bench_columns(const Arguments& arguments) {
  if (arguments.has("latency")) {
    return {{"workload", "workload"},
            {"cold_first_call_ms", "first call, empty cache (ms)", 1},
            {"first_call_ms", "warm cache (ms)", 2},
            {"warm_call_us", "later calls (us)", 2},
            {"bare_launch_us", "bare launch (us)", 2},
            {"overhead_us", "overhead (us)", 2}};
  }
  if (arguments.has("reader")) {
    return {{"workload", "workload"},
            {"hints", "hints", Column::kWords, 13},
            {"hinted_us", "with them (us)", 2},
            {"unhinted_us", "without (us)", 2},
            {"speedup", "speedup", 3},
            {"met", "met"},
            {"status", "result"}};
  }
  std::vector<Column> columns{{"workload", "workload"},
                              {"time_us", "time (us)", 2},
                              {"gb_per_s", "GB/s", 0, 6},
                              {"copy_us", "copy (us)", 2},
                              {"copy_ratio", "copy ratio", 3},
                              {"target", "target", 2},
                              {"met", "met"},
                              {"block_size", "block", 0},
                              {"status", "result"}};
  if (arguments.has("sweep")) columns.push_back({"counts_table", "table counted"});
  return columns;
}

/// Over the large cases with aligned memory. Null where there are none.
Json sweep_summary(const Json& rows) {
  std::vector<std::pair<double, std::string>> ratios;
  std::vector<std::string> with_table;
  for (const Json& row : rows) {
    const auto name = row["workload"].get<std::string>();
    if (row["status"] != "right" || row["bytes"] < kLargeBytes) continue;
    if (group_of(name) == "misaligned" || group_of(name) == "tokens") continue;
    ratios.emplace_back(row["copy_ratio"].get<double>(), name);
    if (row["counts_table"].get<bool>()) with_table.push_back(name);
  }
  if (ratios.empty()) return nullptr;
  std::sort(ratios.begin(), ratios.end());
  const std::size_t count = ratios.size();
  return {{"cases", count},
          {"median_ratio", (ratios[(count - 1) / 2].first + ratios[count / 2].first) / 2},
          {"worst_ratio", ratios[0].first},
          {"worst_case", ratios[0].second},
          {"count_table", with_table}};
}

void print_sweep_summary(const Json& summary) {
  fmt::print(
      "\nOver {} of 25 MB and more, apart from the groups misaligned and tokens:\n"
      "median copy ratio {:.3f}, worst {:.3f} ({}); {} of them count the table's bytes.\n",
      counted(summary["cases"].get<std::size_t>(), "case"), summary["median_ratio"].get<double>(),
      summary["worst_ratio"].get<double>(), summary["worst_case"].get<std::string>(),
      summary["count_table"].size());
}

int run_bench(const Arguments& arguments) {
  arguments.allow_one_of({"latency", "reader"});
  const Style style = style_of(arguments);
  const int device = device_of(arguments);
  const std::vector<Workload> workloads = bench_workloads(arguments);
  if (arguments.has("list")) {
    list_workloads(workloads, style);
    return kSuccess;
  }

  // Only forked processes use the engine, so this one never opens the driver.
  Engine engine(engine_options(arguments));
  Json document = run_isolated([&] { return machine_report(engine, device); });
  if (style == Style::text) log_line("{}", machine_text(document));
  const std::string mode = arguments.has("latency")  ? "latency"
                           : arguments.has("reader") ? "reader"
                                                     : "speed";
  document.update({{"command", "bench"}, {"mode", mode}});
  Table table(style, bench_columns(arguments));
  for (const Workload& workload : workloads)
    table.fit(Json::array({{{"workload", workload.name}}}));

  // Made here, since the process of a case may be killed.
  std::optional<ScratchDirectory> scratch;
  if (mode == "latency") scratch.emplace();
  int status = kSuccess;
  const auto measure = [&](std::size_t i) {
    if (scratch) {
      return measure_first_calls(engine.options(), scratch->path() / std::to_string(i),
                                 workloads[i], device);
    }
    return (mode == "reader" ? measure_reader : measure_speed)(engine, workloads[i], device);
  };
  const auto receive = [&](std::size_t i, const Json& answer) {
    Json row{{"workload", workloads[i].name}};
    row.update(answer.contains("failure")
                   ? Json{{"status", "failed"}, {"reason", answer["failure"]}}
                   : answer);
    table.add(row);
    if (!row.contains("reason")) return;
    log_line("{}: {}", workloads[i].name, row["reason"].get<std::string>());
    status = kFailure;
  };
  catch_interrupts();
  run_isolated(workloads.size(), measure, receive);

  if (arguments.has("sweep") && mode == "speed") {
    const Json& summary = document["summary"] = sweep_summary(table.rows());
    if (style == Style::text && !summary.is_null()) print_sweep_summary(summary);
  }
  table.finish(document);
  return status;
}

}  // namespace

Command bench_command() {
  Command command{
      .name = "bench",
      .summary = "check workloads against fp64, and time them against a copy",
      .operands = "[WORKLOAD...]",
      .most_operands = kAnyNumber,
      .about =
          "Runs the workloads, by default all, as a caller would get them. The copy ratio\n"
          "is the time of a device copy of as many bytes over ours. Targets are those for\n"
          "an H100: a missed one is shown, and only a wrong result or an error is a\n"
          "failure.",
      .examples =
          "rope-jit bench --list\n"
          "rope-jit bench wan-causal decode --json\n"
          "rope-jit bench --model config.json --tokens 64\n"
          "rope-jit bench --sweep head_dim layout",
      .options = {{"Options",
                   {{"list", nullptr, "list the workloads and run nothing"},
                    {"sweep", nullptr, "vary one thing at a time; the names are groups or cases"},
                    {"latency", nullptr, "time the first call, and the host's part of later ones"},
                    {"reader", nullptr,
                     "time RoPE and a kernel that reads its output, with cache hints and without"},
                    kDeviceOption,
                    kCacheDirOption,
                    kJsonOption,
                    kCsvOption}}},
      .run = run_bench};
  for (const OptionGroup& group : model_groups()) command.options.push_back(group);
  return command;
}

}  // namespace ropejit::cli
