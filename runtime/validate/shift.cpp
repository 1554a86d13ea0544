#include "runtime/validate/shift.hpp"

#include <algorithm>
#include <span>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "ropejit/runtime.hpp"
#include "runtime/validate/overlap.hpp"
#include "runtime/validate/steps.hpp"

namespace ropejit {
namespace {

/// Layers share a launch only while their rows fit in this much workspace, which the L2 cache can
/// then hold until they are copied back.
constexpr std::int64_t kWorkspaceBytes = 16 << 20;
constexpr std::int64_t kWorkspaceAlignment = 256;

constexpr Name layer_name(std::size_t index, const char* field) { return {field, "layers", index}; }

/// The layers of one launch. It is `staged` if it goes through the workspace.
struct LayerGroup {
  Problem problem;
  bool staged = false;
};

bool are_alike(const Layer& a, const Layer& b) {
  const auto alike = [&](Tensor Layer::*member) {
    return (a.*member).dtype == (b.*member).dtype && (a.*member).shape == (b.*member).shape;
  };
  return alike(&Layer::keys) && alike(&Layer::out) && alike(&Layer::dynamic_scale);
}

/// The bytes of the workspace that hold a view's rows, with `width` elements for each head.
std::int64_t staged_bytes(const Task& task, const View& view, std::int64_t width) {
  return round_up(task.rows() * view.heads * width * size_of(view.dtype), kWorkspaceAlignment);
}

std::int64_t staged_bytes(const Task& task) {
  return staged_bytes(task, task.input, task.head_dim()) +
         staged_bytes(task, task.input_scales, task.spec.scale_blocks);
}

Pairing as_written(Pairing pairing) {
  if (pairing == Pairing::interleaved_to_half) return Pairing::half_split;
  return pairing == Pairing::half_to_interleaved ? Pairing::interleaved : pairing;
}

class GroupReader {
 public:
  GroupReader(const Shift& shift, LayerGroup& group)
      : shift_(shift),
        group_(group),
        problem_(group.problem),
        arguments_(shift.layers[0].keys.device),
        gathers_(shift.slots.given()),
        scatters_(gathers_ || shift.out_slots.given()),
        out_layout_(shift.cache_layout.value_or(shift.layout)),
        layout_(gathers_ || !scatters_ ? out_layout_ : shift.layout) {}

  /// Takes the layers from `first` on that share a launch, and adds their tensors to `arrays`.
  void read(std::size_t first, std::vector<Array>& arrays) {
    problem_.device = shift_.layers[0].keys.device;
    problem_.dependent_launch = shift_.dependent_launch;
    problem_.unseen_indices = scatters_;
    // One kernel serves with slots and without.
    problem_.operation.shift = problem_.operation.slots = true;
    problem_.operation.page_table = shift_.pages.table.given();
    if (gathers_) problem_.sources = read_slots(shift_.slots, named("slots"), arguments_);
    read_layer(first);
    const std::int64_t each = std::max<std::int64_t>(staged_bytes(problem_.tasks[0]), 1);
    const std::int64_t most = group_.staged ? kWorkspaceBytes / each : std::int64_t{kMaxTensors};
    const std::size_t end =
        std::min(shift_.layers.size(), first + std::clamp<std::int64_t>(most, 1, kMaxTensors));
    for (std::size_t i = first + 1; i < end && are_alike(shift_.layers[first], shift_.layers[i]);
         ++i) {
      read_layer(i);
    }
    read_rows();
    read_rotation(first);
    if (problem_.tasks[0].spec.scale_blocks != 0) resolve_scaling(shift_.scaling, problem_);
    const std::span<const Array> taken = arguments_.arrays();
    arrays.insert(arrays.end(), taken.begin(), taken.end());
  }

 private:
  /// What a layer reads and what it writes, which in place are one array.
  struct Ends {
    const Array &read, &written;

    [[nodiscard]] bool in_place() const { return &read == &written; }
  };

  Ends take(const Tensor& read, Name name, const Tensor& written, Name out_name, DTypeSet types) {
    if (!written.given()) {
      const Array& both = arguments_.write(read, name, types);
      return {both, both};
    }
    const Array& source = arguments_.read(read, name, types);
    return {source, arguments_.write_or_reuse(written, out_name, {source.dtype}, source)};
  }

  void read_layer(std::size_t index) {
    const Layer& layer = shift_.layers[index];
    const Ends keys = take(layer.keys, layer_name(index, "keys"), layer.out,
                           layer_name(index, "out"), kOutputTypes);
    Task& task = problem_.tasks.emplace_back();
    task.spec.channels.head_dim = head_dim_of(keys.read);
    task.spec.input = task.spec.output = keys.read.dtype;
    task.rotate = layer.rotate;
    task.from_slots = gathers_;
    task.to_slots = scatters_;
    task.in_place = keys.in_place() && !shift_.out_slots.given();
    group_.staged |= keys.in_place() ? !task.in_place : may_overlap(keys.read, keys.written);
    read_views(keys, task);

    resolve_scale(layer.scale, layer.scale_tensor, layer_name(index, ""), arguments_, task);
    const bool has_given_scale = task.scale != 1.0 || task.scale_tensor != nullptr;
    task.scale = 1.0;
    task.scale_tensor = nullptr;
    if (layer.dynamic_scale.given()) {
      check_dynamic_scale(layer_name(index, "dynamic_scale"), has_given_scale, task);
      read_dynamic_scales(index, keys, task);
    } else if (layer.out_dynamic_scale.given()) {
      refuse("{} is given without dynamic_scale", layer_name(index, "out_dynamic_scale"));
    }
    // From here on the input has a token for each row that moves, and the strides of its cache.
    problem_.source_cache = {task.input.batch, task.input.tokens};
    problem_.cached = {task.output.batch, task.output.tokens};
    problem_.batch = task.input.batch = gathers_ ? problem_.sources.samples : task.input.batch;
    problem_.tokens = task.input.tokens = gathers_ ? problem_.sources.items : task.input.tokens;
  }

  void read_views(const Ends& keys, Task& task) const {
    if (keys.read.rank == 3 && shift_.layout == Layout::bhsd) {
      refuse("layout is 'bhsd', but {} has shape {}; give it a batch, as in keys[None]",
             keys.read.name, keys.read.shape());
    }
    const bool paged = shift_.cache_layout || problem_.operation.page_table;
    read_cache(keys.read, layout_, paged && gathers_, task.head_dim(), task.input);
    read_cache(keys.written, out_layout_, paged, task.head_dim(), task.output);
    const View& input = task.input;
    const View& output = task.output;
    if (output.heads != input.heads ||
        (!scatters_ && (output.batch != input.batch || output.tokens != input.tokens))) {
      refuse("{} has shape {}, but needs the heads of keys {}, and without slots their rows too",
             keys.written.name, keys.written.shape(), keys.read.shape());
    }
    if (problem_.operation.page_table && gathers_ && output.tokens != input.tokens) {
      refuse("keys and out have pages of {} and of {} rows, but share one page_table", input.tokens,
             output.tokens);
    }
  }

  void read_dynamic_scales(std::size_t index, const Ends& keys, Task& task) {
    const Layer& layer = shift_.layers[index];
    const Name out_name = layer_name(index, "out_dynamic_scale");
    if (!keys.in_place() && !layer.out_dynamic_scale.given())
      refuse("{} is missing, but out needs scales of its own", out_name);
    const Ends scales = take(layer.dynamic_scale, layer_name(index, "dynamic_scale"),
                             layer.out_dynamic_scale, out_name, {DType::fp32});
    if (scales.in_place() != keys.in_place())
      refuse("{} must be the keys' own scales exactly where out is the keys", out_name);
    if (!keys.in_place()) {
      group_.staged |= may_overlap(scales.read, scales.written) ||
                       may_overlap(scales.read, keys.written) ||
                       may_overlap(keys.read, scales.written);
    }
    const std::int64_t head_dim = task.head_dim();
    const auto blocks =
        read_token_scales(scales.read, layout_, task.input, head_dim, task.input_scales);
    if (blocks != read_token_scales(scales.written, out_layout_, task.output, head_dim, task.found))
      refuse("{} has shape {}, but needs {} blocks", out_name, scales.written.shape(), blocks);
    task.spec.scale_blocks = blocks;
  }

  void read_rows() {
    if (shift_.out_slots.given()) {
      problem_.slots = read_by_token(shift_.out_slots, named("out_slots"), problem_.batch,
                                     problem_.tokens, arguments_);
    } else {
      problem_.slots = problem_.sources;
    }
    if (!scatters_ && shift_.pages.table.given()) refuse("page_table is given without slots");
    resolve_pages(shift_.pages, problem_.tokens, arguments_, problem_);
  }

  /// Windows, pairs and axes are those of a call that would write these layers.
  void read_rotation(std::size_t first) {
    const bool rotates = std::ranges::any_of(problem_.tasks, &Task::rotate);
    Call call;
    for (Task& task : problem_.tasks) {
      call.tensors.emplace_back();
      if (shift_.hadamard && rotates)
        set_hadamard(Hadamard::after, layer_name(first, "keys"), task);
    }
    call.coefficients = frequencies(shift_.frequencies);
    call.positions = Ids{shift_.by_row};
    call.split = shift_.split;
    call.axis_order = shift_.axis_order;
    call.pairing = as_written(shift_.pairing);
    call.rotary_offset = rotates ? shift_.rotary_offset : 0;
    resolve_coefficients(call, arguments_, problem_);
    resolve_distances(call, shift_.by, arguments_, problem_);
  }

  const Shift& shift_;
  LayerGroup& group_;
  Problem& problem_;
  Arguments arguments_;
  bool gathers_, scatters_;
  Layout out_layout_, layout_;
};

/// A layer that is staged has been read before any of it is written.
bool may_share_memory(const Array& written, const Array& other) {
  return !other.written && other.name.list != nullptr && written.name.list != nullptr &&
         other.name.index == written.name.index;
}

std::vector<LayerGroup> read_groups(const Shift& shift, std::vector<Array>& arrays) {
  if (shift.layers.empty()) refuse("there are no keys; pass those of one layer or more");
  if (const int device = shift.layers[0].keys.device; device < kHost)
    refuse("layers[0].keys has the device {}; use an ordinal or kHost", device);
  if (shift.scaling.span == ScaleSpan::sequence)
    refuse("scales over sequences cannot be shifted; write the keys with a scale for each token");
  const auto has_scales = [](const Layer& layer) { return layer.dynamic_scale.given(); };
  if (shift.scaling != DynamicScaling{} && std::ranges::none_of(shift.layers, has_scales))
    refuse("the floor or rounding of scales is set, but no layer has a dynamic_scale");
  std::vector<LayerGroup> groups;
  groups.reserve(ceil_div(std::ssize(shift.layers), kMaxTensors));
  arrays.reserve(2 * shift.layers.size() + 8);
  for (std::size_t next = 0; next < shift.layers.size(); next += groups.back().problem.tasks.size())
    GroupReader(shift, groups.emplace_back()).read(next, arrays);
  return groups;
}

/// A workspace holds `Problem::writers`, and then the rows that are staged. Launches use it in
/// turn.
struct WorkspaceBytes {
  std::int64_t writers = 0, staged = 0;

  [[nodiscard]] std::int64_t floats() const { return (writers + staged) / size_of(DType::fp32); }
};

WorkspaceBytes workspace_bytes(const std::vector<LayerGroup>& groups) {
  WorkspaceBytes most;
  for (const auto& [problem, staged] : groups) {
    if (problem.device != kHost && problem.slots.data != nullptr) {
      const std::int64_t rows = problem.cached.pages * problem.cached.page_rows;
      most.writers = std::max(most.writers, round_up(4 * rows, kWorkspaceAlignment));
    }
    if (staged)
      most.staged =
          std::max(most.staged, staged_bytes(problem.tasks[0]) * std::ssize(problem.tasks));
  }
  return most;
}

/// A dense view at `cursor` of the task's rows in `like`. Moves the cursor past it.
View staged_view(const Task& task, const View& like, std::int64_t width, char*& cursor) {
  const std::int64_t head = width * size_of(like.dtype);
  const View view{.data = cursor,
                  .dtype = like.dtype,
                  .batch = task.input.batch,
                  .tokens = task.input.tokens,
                  .heads = like.heads,
                  .batch_stride = head * like.heads * task.input.tokens,
                  .token_stride = head * like.heads,
                  .head_stride = head,
                  .channel_stride = size_of(like.dtype)};
  cursor += staged_bytes(task, like, width);
  return view;
}

/// Both passes have the slots to read, so that both skip the same rows.
void add_both_passes(const Problem& whole, char* cursor, std::vector<Problem>& problems) {
  problems.insert(problems.end(), 2, whole);
  Problem& rotating = problems.rbegin()[1];
  Problem& copying = problems.back();
  rotating.slots = {};
  rotating.workspace = cursor;
  for (std::size_t i = 0; i < whole.tasks.size(); ++i) {
    const Task& task = whole.tasks[i];
    Task& first = rotating.tasks[i];
    Task& second = copying.tasks[i];
    first.output = second.input = staged_view(task, task.input, task.head_dim(), cursor);
    if (const int blocks = task.spec.scale_blocks; blocks != 0)
      first.found = second.input_scales = staged_view(task, task.input_scales, blocks, cursor);
    first.in_place = second.in_place = first.to_slots = second.from_slots = second.rotate = false;
  }
}

}  // namespace

std::vector<Problem> resolve_shift(const Shift& shift, const Tensor& workspace) {
  std::vector<Array> arrays;
  std::vector<LayerGroup> groups = read_groups(shift, arrays);
  const WorkspaceBytes bytes = workspace_bytes(groups);
  char* scratch = nullptr;
  if (bytes.floats() != 0) {
    if (!workspace.given()) {
      refuse("{}, so the shift needs a workspace of {} fp32 elements",
             bytes.staged != 0 ? "results may overwrite rows that are read"
                               : "a GPU checks that no row is written twice",
             bytes.floats());
    }
    Arguments arguments(groups[0].problem.device);
    scratch = arrays.emplace_back(take_workspace(workspace, bytes.floats(), arguments)).data;
  }
  check_arrays(arrays, may_share_memory);
  std::vector<Problem> problems;
  problems.reserve(groups.size());
  for (auto& [problem, staged] : groups) {
    problem.writers = scratch;
    if (staged) {
      add_both_passes(problem, scratch + bytes.writers, problems);
    } else {
      problems.push_back(problem);
    }
  }
  return problems;
}

Problem first_problem(const Shift& shift, const Tensor& workspace) {
  std::vector<Array> arrays;
  Problem problem = read_groups(shift, arrays)[0].problem;
  problem.writers = static_cast<char*>(workspace.data);
  return problem;
}

std::size_t workspace_size(const Shift& shift) {
  std::vector<Array> arrays;
  return static_cast<std::size_t>(workspace_bytes(read_groups(shift, arrays)).floats());
}

}  // namespace ropejit
