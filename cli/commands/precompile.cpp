#include <fmt/format.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "cache/inventory.hpp"
#include "cli/commands.hpp"
#include "cli/kernel_options.hpp"
#include "cli/machine.hpp"
#include "cli/model_options.hpp"
#include "cli/process.hpp"
#include "cli/spelling.hpp"
#include "generator/name.hpp"
#include "generator/variants.hpp"
#include "runtime/load/stock.hpp"

namespace ropejit::cli {
namespace {

/// By name, so that each is there once.
using SpecSet = std::map<std::string, Spec>;

/// What another cache was used for.
struct Trial {
  std::vector<Spec> specs;
  std::vector<cache::TuningRecord> tunings;
  std::set<int> architectures;
  std::size_t left_out = 0;
};

void read_trial_file(const cache::Item& item, Trial& trial) {
  if (item.state != cache::State::intact) refuse("it is {}", name_of(item.state));
  if (item.kind == cache::Kind::kernel) {
    trial.specs.push_back(parse_spec(item.kernel.name));
    trial.architectures.insert(read_arch("from", item.kernel.arch));
  } else {
    trial.specs.push_back(parse_spec(item.tuning.kernel));
    trial.tunings.push_back(item.tuning);
  }
}

Trial read_trial(const std::string& directory) {
  Trial trial;
  for (const cache::Item& item : cache::list(directory)) {
    try {
      if (item.kind != cache::Kind::temporary) read_trial_file(item, trial);
    } catch (const std::runtime_error& error) {
      log_line("left out {}: {}", printable(item.path.string()), printable(error.what()));
      ++trial.left_out;
    }
  }
  if (trial.specs.empty()) {
    fail(ErrorCode::io_failed, "--from is {}, but there is no cache with kernels", directory);
  }
  return trial;
}

std::vector<Choice> wanted_kernels(const Arguments& arguments, const Trial& trial) {
  std::vector<Choice> choices;
  for (const ModelCall& call : chosen_model_calls(arguments)) choices.push_back({call.operation});
  if (arguments.has("from")) refuse_description(arguments, "--from");
  // Other lengths than the trial's take the other variants.
  for (const Spec& spec : trial.specs) choices.push_back({spec.operation});
  if (choices.empty()) {
    if (!arguments.has("kernel") && !describes_operation(arguments)) {
      misuse("name the kernels with --model, --from, --kernel, or options such as --head-dim");
    }
    choices = chosen_kernels(arguments);
  }
  if (!arguments.has("backward")) return choices;
  const std::size_t forwards = choices.size();
  add_backwards(choices);
  if (!arguments.has("model")) return choices;
  // Autograd also hands over gradients that are transposed, or expanded from one number.
  for (std::size_t i = choices.size(); i-- > forwards;) {
    choices.emplace_back(Choice(choices[i])).operation.width = 1;
  }
  return choices;
}

void add_tuned_variants(SpecSet& specs, const Options& options) {
  std::set<std::string> operations;
  for (const auto& [name, spec] : specs) operations.insert(name_of(spec.operation));
  const cache::Cache caches(options.cache_dir, options.read_only_caches);
  for (const Spec& spec : tuned_variants(operations, caches.searched()))
    specs.emplace(name_of(spec), spec);
}

struct Job {
  Spec spec;
  int arch;
  const char* status = "not reached";
  bool ptx_only = false;
};

void build(Engine& engine, Job& job) {
  std::optional<cache::KernelEntry> entry = engine.builder().find(job.spec, job.arch);
  const bool present = entry.has_value();
  if (!present) {
    entry = engine.builder().compile(job.spec, job.arch);
    engine.cache().store(*entry);
  }
  job.status = present ? "present" : "compiled";
  job.ptx_only = entry->kind == "ptx";
}

/// Stops at the first failure, which the others would only repeat, and throws it.
void build_in_parallel(Engine& engine, std::vector<Job>& jobs, std::size_t threads) {
  std::atomic<std::size_t> next = 0;
  std::mutex mutex;
  std::size_t done = 0;
  std::exception_ptr failure;
  const auto work = [&] {
    for (std::size_t i = next++; i < jobs.size() && !interrupted(); i = next++) {
      try {
        build(engine, jobs[i]);
        const std::lock_guard lock(mutex);
        if (engine.options().log) continue;
        show_progress(fmt::format("[{}/{}] {}", ++done, jobs.size(), name_of(jobs[i].spec)));
      } catch (...) {
        const std::lock_guard lock(mutex);
        failure = std::current_exception();
        next = jobs.size();
      }
    }
  };
  std::vector<std::jthread> workers(std::min(threads, jobs.size()));
  for (std::jthread& worker : workers) worker = std::jthread(work);
  workers.clear();
  show_progress("");
  if (failure) std::rethrow_exception(failure);
}

/// A record that the target has already is the later word, and stays.
std::size_t carry_over(const std::vector<cache::TuningRecord>& tunings, const cache::Cache& cache) {
  std::size_t carried = 0;
  for (const cache::TuningRecord& record : tunings) {
    if (cache.find(record)) continue;
    cache.store(record);
    ++carried;
  }
  return carried;
}

Json job_rows(const std::vector<Job>& jobs) {
  Json rows = Json::array();
  std::set<int> ptx_only;
  for (const Job& job : jobs) {
    rows.push_back({{"kernel", name_of(job.spec)},
                    {"arch", fmt::format("sm_{}", job.arch)},
                    {"status", job.status}});
    if (job.ptx_only && ptx_only.insert(job.arch).second) {
      log_line("NVRTC does not know sm_{}, which got PTX for the driver to compile", job.arch);
    }
  }
  return rows;
}

/// Looks as a job on each architecture would, and returns how many kernels it would miss.
std::size_t check(Engine& engine, std::vector<Job>& jobs) {
  std::size_t missing = 0;
  for (Job& job : jobs) {
    const bool served = std::ranges::any_of(serving_architectures(job.arch), [&](int arch) {
      return engine.builder().find(job.spec, arch).has_value();
    });
    job.status = served ? "present" : "missing";
    if (!served) ++missing;
  }
  return missing;
}

int run_precompile(const Arguments& arguments) {
  const Stopwatch watch;
  arguments.allow_one_of({"model", "from", "kernel"});
  arguments.allow_one_of({"check", "dry-run"});
  limit_combinations(arguments);
  const auto threads = arguments.integer("jobs", 1, 1024).value_or(usable_cores());
  std::vector<int> architectures = given_architectures(arguments);
  const std::optional<std::string> from = arguments.path("from");
  const Trial trial = from ? read_trial(*from) : Trial{};
  SpecSet specs;
  for (const Spec& spec : trial.specs) specs.emplace(name_of(spec), spec);
  for (const Choice& choice : wanted_kernels(arguments, trial)) {
    for (const Spec& spec : specs_of(choice, arguments)) specs.emplace(name_of(spec), spec);
  }

  const bool checks = arguments.has("check");
  add_tuned_variants(specs, engine_options(arguments));
  Options options = checks ? inspected_caches(arguments) : engine_options(arguments);
  if (!checks) {
    // The directory has to stand alone, so what only another cache holds is compiled again.
    required_cache_dir(options);
    options.read_only_caches.clear();
  }
  Engine engine(options);
  if (architectures.empty())
    architectures = {trial.architectures.begin(), trial.architectures.end()};
  if (architectures.empty()) architectures = present_architectures(engine);

  std::vector<Job> jobs;
  for (const auto& [name, spec] : specs) {
    for (const int arch : architectures) jobs.push_back({spec, arch});
  }
  Table table(style_of(arguments), {{"arch", "arch"}, {"status", "status"}, {"kernel", "kernel"}});
  if (checks) {
    const std::size_t missing = check(engine, jobs);
    const std::size_t wanted = jobs.size();
    if (!arguments.has("json"))
      std::erase_if(jobs, [](const Job& job) { return job.status == std::string_view("present"); });
    table.add_all(job_rows(jobs));
    table.finish({{"cache_dir", options.cache_dir}, {"missing", missing}}, "kernels");
    log_line("{} of {} missing", missing, counted(wanted, "kernel"));
    if (missing != 0) {
      log_line("{}. Run this without --check to build them",
               take_stock(engine.cache().searched(), std::nullopt).findings);
    }
    return missing == 0 && trial.left_out == 0 ? kSuccess : kFailure;
  }
  if (arguments.has("dry-run")) {
    for (Job& job : jobs)
      job.status = engine.builder().find(job.spec, job.arch) ? "present" : "missing";
    table.add_all(job_rows(jobs));
    table.finish({{"cache_dir", options.cache_dir}}, "kernels");
    return kSuccess;
  }

  catch_interrupts();
  build_in_parallel(engine, jobs, threads);
  const std::size_t carried = interrupted() ? 0 : carry_over(trial.tunings, engine.cache());
  const Json rows = job_rows(jobs);
  const Statistics totals = engine.statistics();
  if (arguments.has("json")) {
    table.add_all(rows);
    table.finish({{"cache_dir", options.cache_dir},
                  {"compiled", totals.compiles},
                  {"present", totals.cache_hits},
                  {"tunings_carried", carried},
                  {"left_out", trial.left_out}},
                 "kernels");
  } else {
    fmt::print("{} for sm_{} in {}: {} compiled, {} already there{} ({:.1f} s)\n",
               counted(specs.size(), "kernel"), fmt::join(architectures, ", sm_"),
               options.cache_dir.string(), totals.compiles, totals.cache_hits,
               from ? fmt::format(", {} carried over", counted(carried, "tuning record")) : "",
               watch.milliseconds() / 1000);
  }
  // An image that lacks a kernel must not pass for complete.
  return trial.left_out == 0 ? kSuccess : kFailure;
}

}  // namespace

Command precompile_command() {
  return {
      .name = "precompile",
      .summary = "fill a cache ahead of time, with no GPU",
      .about =
          "Compiles kernels into a cache, with every variant that the runtime may pick, and skips\n"
          "those that are there. Options with a value take lists, and all combinations are built.",
      .examples =
          "rope-jit precompile --head-dim 64,128 --dtype fp16,bf16 --arch sm_80,sm_90\n"
          "rope-jit precompile --model config.json --backward --arch sm_90 --cache-dir kernels\n"
          "rope-jit precompile --from kernels --arch sm_100 --cache-dir kernels",
      .options = with_kernel_options(
          {{"Options",
            {{"arch", "ARCH",
              "sm_90, 90 or 9.0 (default: those of --from, else this machine's GPUs, else sm_90)"},
             kCacheDirOption,
             {"from", "DIR", "rebuild the kernels of this cache, and take its tuning records"},
             {"backward", nullptr, "also the kernels of the backward pass"},
             {"jobs,j", "N", "compiles at a time (default: one for each core)"},
             {"dry-run", nullptr, "list the kernels and whether they are there; compile nothing"},
             {"check", nullptr, "compile nothing, and fail if a job would miss one of the kernels"},
             kJsonOption}},
           model_options()}),
      .run = run_precompile};
}

}  // namespace ropejit::cli
