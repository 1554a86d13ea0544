#include "measure/experiment.hpp"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.hpp"
#include "base/dtype.hpp"
#include "base/fail.hpp"
#include "generator/name.hpp"

namespace ropejit {
namespace {

constexpr std::int64_t kBytesToCycle = 500'000'000;
constexpr std::int64_t kMostSets = 64;
constexpr std::int64_t kFewestSteps = 12;

std::int64_t counted_bytes(const Workload& workload, const Sample& sample) {
  const Problem problem = sample.invocation.problem();
  if (!has_work(problem)) refuse("the workload has no elements to time");
  const Table& table = problem.table;
  if (!workload.count_table || table.kind == TableKind::frequencies) return moved_bytes(problem);
  const std::int64_t per_column = table.kind == TableKind::matrices ? 4
                                  : table.kind == TableKind::angles ? 1
                                                                    : 2;
  const std::int64_t columns = table.pairs * (table.per_channel ? 2 : 1);
  return moved_bytes(problem) + std::min(table.rows, problem.batch * problem.tokens) * columns *
                                    per_column * size_of(table.dtype);
}

/// An operation in place touches half as much memory as it moves.
int sets_for(const Workload& workload, std::int64_t bytes) {
  return static_cast<int>(
      std::min(kBytesToCycle / std::max<std::int64_t>(workload.in_place ? bytes / 2 : bytes, 1) + 1,
               kMostSets));
}

/// The reader's sums over up to four heads of a task's output, dense from `sink` on.
View sums_of(const Task& task, char* sink) {
  const View& read = task.output;
  const std::int64_t heads = read.heads / std::gcd<std::int64_t>(read.heads, 4);
  const std::int64_t head = task.head_dim() * size_of(read.dtype);
  return {.data = sink,
          .dtype = read.dtype,
          .batch = read.batch,
          .tokens = read.tokens,
          .heads = heads,
          .batch_stride = read.tokens * heads * head,
          .token_stride = heads * head,
          .head_stride = head,
          .channel_stride = size_of(read.dtype)};
}

std::int64_t room_for(const View& sums) { return round_up(sums.batch * sums.batch_stride, 256); }

/// A problem that reads all outputs of `writer` and writes their sums.
Problem reader_of(const Problem& writer, char* sink) {
  Problem reader = writer;
  reader.operation.backward = reader.operation.slots = reader.operation.page_table = false;
  reader.operation.head_map = HeadMap::sum;
  reader.operation.norm_kind = NormKind::rms;
  reader.operation.norm_after = reader.operation.head_vectors = false;
  for (Task& task : reader.tasks) {
    const View read = task.output;
    if (task.to_slots || !kInputTypes.has(read.dtype))
      refuse("no reader takes slots or 8-bit outputs");
    task = {.spec = {task.spec.channels, read.dtype, read.dtype},
            .input = read,
            .output = sums_of(task, sink),
            .saved = {},
            .totals = {},
            .rotate = false};
    sink += room_for(task.output);
  }
  return reader;
}

}  // namespace

Experiment::Experiment(Engine& engine, const Workload& workload, int device)
    : side_(engine.gpu_side()),
      gpu_(side_.driver.gpu(device)),
      current_(side_.driver, gpu_),
      stream_(side_.driver),
      sample_(workload),
      bytes_(counted_bytes(workload, sample_)),
      staging_(stream_, sample_, device, sets_for(workload, bytes_)) {
  for (int set = 0; set < staging_.sets(); ++set)
    problems_.push_back(staging_.invocation(set).problem());
  plan_ = make_plan(problems_[0]);
}

Launcher Experiment::usual_launcher() {
  return side_.tuner.launcher(problems_[0], plan_, gpu_, stream_.get());
}

Launcher Experiment::launcher(Knobs knobs) {
  return {&side_.kernels.get({plan_.operation, knobs}, gpu_)};
}

void Experiment::prepare(const std::vector<Knobs>& variants) {
  std::vector<Spec> specs;
  specs.reserve(variants.size());
  for (const Knobs knobs : variants) specs.push_back({plan_.operation, knobs});
  side_.kernels.load_all(specs, gpu_);
}

Results Experiment::run(const Launcher& launcher) {
  staging_.reset();
  launch(launcher, 0);
  return staging_.download();
}

void Experiment::launch(const Launcher& launcher, int step) const {
  launcher.run(side_.driver, gpu_, problems_[step % problems_.size()], plan_, stream_.get());
}

int Experiment::steps() const { return static_cast<int>(round_up(kFewestSteps, staging_.sets())); }

Owned<CUgraph> Experiment::capture(const Step& step) const {
  const Driver& driver = side_.driver;
  CUgraph graph = nullptr;
  driver.check(driver.begin_capture(stream_.get(), CU_STREAM_CAPTURE_MODE_RELAXED),
               "begin a capture");
  try {
    for (int index = 0; index < steps(); ++index) step(index);
  } catch (...) {
    if (driver.end_capture(stream_.get(), &graph) == CUDA_SUCCESS) driver.destroy_graph(graph);
    throw;
  }
  driver.check(driver.end_capture(stream_.get(), &graph), "end a capture");
  return {graph, driver.destroy_graph};
}

Comparison Experiment::time(const std::vector<Launcher>& launchers, int replays) {
  return compare(
      launchers, [](int) {}, replays);
}

Comparison Experiment::compare(const std::vector<Launcher>& launchers, const Step& after_launch,
                               int replays) {
  // Sizes that are no multiple of 4 KiB are copied a fifth slower, which would flatter us.
  const std::int64_t half = bytes_ < (1 << 21) ? bytes_ / 2 : bytes_ / 2 / 4096 * 4096;
  // The copy cycles through as many sets as the launches do, and reads their random input.
  const std::int64_t pitch = round_up(half, 4096);
  const auto input = static_cast<std::int64_t>(sample_.buffers[0].bytes.size());
  std::vector<DeviceMemory> buffers;
  for (int set = 0; set < staging_.sets(); ++set) {
    char* source = buffers.emplace_back(stream_.allocate(2 * pitch)).get();
    for (std::int64_t done = 0; done < half; done += input)
      stream_.copy(source + done, staging_.address(0), std::min(input, half - done));
  }

  // The copy follows each launcher, or a table that one kept in the L2 cache would help the next.
  std::vector<Owned<CUgraph>> contenders;
  for (const Launcher& launcher : launchers) {
    contenders.push_back(capture([&](int step) {
      launch(launcher, step);
      after_launch(step);
    }));
    contenders.push_back(capture([&](int step) {
      char* source = buffers[step % buffers.size()].get();
      stream_.copy(source + pitch, source, half);
    }));
  }
  const std::vector<Timing> timings = time_on_gpu(stream_, contenders, steps(), replays);
  Comparison comparison;
  for (std::size_t i = 0; i < timings.size(); i += 2) {
    comparison.launchers.push_back(timings[i]);
    comparison.copy = timings[i + 1];
  }
  return comparison;
}

std::vector<Timing> Experiment::time_with_reader(const std::vector<Launcher>& launchers,
                                                 int replays) {
  std::int64_t room = 0;
  for (const Task& task : problems_[0].tasks) room += room_for(sums_of(task, nullptr));
  const DeviceMemory sink = stream_.allocate(room);
  std::vector<Problem> readers;
  readers.reserve(problems_.size());
  for (const Problem& problem : problems_) readers.push_back(reader_of(problem, sink.get()));
  const Plan plan = make_plan(readers[0]);
  const Launcher reader{&side_.kernels.get({plan.operation, {2, CacheHints::none}}, gpu_),
                        kDefaultBlockSize, false};

  const Step read = [&](int step) {
    reader.run(side_.driver, gpu_, readers[step % readers.size()], plan, stream_.get());
  };
  return compare(launchers, read, replays).launchers;
}

Benchmark benchmark(Engine& engine, const Workload& workload, int device) {
  Experiment experiment(engine, workload, device);
  const Launcher launcher = experiment.usual_launcher();
  const Verdict verdict = experiment.verify(launcher);
  const Comparison comparison = experiment.time({launcher});
  return {name_of(launcher.kernel->spec), launcher.block_size, experiment.bytes(),
          comparison.launchers[0],        comparison.copy,     verdict};
}

}  // namespace ropejit
