#include "base/fail.hpp"
#include "runtime/validate/steps.hpp"

namespace ropejit {
namespace {

constexpr std::int64_t kMaxHeads = std::int64_t{1} << 19;

void set_heads(const Array& array, int first, View& view) {
  view.heads = array.size[first];
  view.head_stride = array.stride[first];
  if (array.rank != 5) return;
  const std::int64_t members = array.size[first + 1];
  const std::int64_t groups = view.heads;
  view.heads = groups > kMaxHeads || members > kMaxHeads ? kMaxHeads + 1 : groups * members;
  if (members <= 1 || view.heads > kMaxHeads) return;
  view.head_stride = array.stride[first + 1];
  if (groups > 1 && array.stride[first] != members * view.head_stride) {
    view.group_size = members;
    view.group_stride = array.stride[first];
  }
}

void set_view(const Array& array, Layout layout, std::int64_t head_dim, View& view) {
  if (array.rank < 3 || array.rank > 5) {
    refuse("{} has shape {}, but needs batch, tokens, heads and head_dim, or the last three",
           array.name, array.shape());
  }
  if (array.size[array.rank - 1] != head_dim) {
    refuse("{} has head_dim {}, but its input has {}", array.name, array.size[array.rank - 1],
           head_dim);
  }
  view.data = array.data;
  view.dtype = array.dtype;
  view.channel_stride = array.stride[array.rank - 1];
  Dimensions at = array.rank == 3 ? Dimensions{-1, 0, 1} : dimensions_of(layout);
  if (array.rank == 5 && at.tokens > at.heads) ++at.tokens;
  view.batch = at.batch < 0 ? 1 : array.size[at.batch];
  view.batch_stride = at.batch < 0 ? 0 : array.stride[at.batch];
  view.tokens = array.size[at.tokens];
  view.token_stride = array.stride[at.tokens];
  set_heads(array, at.heads, view);
  if (view.heads > kMaxHeads) {
    refuse("{} has shape {}: more than {} heads", array.name, array.shape(), kMaxHeads);
  }
  if (view.batch > kMaxTokens || view.tokens > kMaxTokens ||
      view.batch * view.tokens > kMaxTokens) {
    refuse("{} has shape {}: more than {} tokens; split the call", array.name, array.shape(),
           kMaxTokens);
  }
}

/// Reads the views of a call's operands, and holds them to one batch and their input's sizes.
class ViewReader {
 public:
  ViewReader(const Call& call, Problem& problem) : layout_(call.layout), problem_(problem) {}

  /// Reads the task's input, from which it has its head_dim and its tokens.
  void read_input(const Array& array, const Operand& operand, Task& task) {
    task.spec.channels.head_dim = head_dim_of(array);
    View& view = task.input;
    set_view(array, layout_, task.head_dim(), view);
    const View& first = problem_.tasks[0].input;
    // Without a token_offset, another number of tokens more likely means a wrong layout.
    if (view.batch != first.batch || (view.tokens != first.tokens && !operand.token_offset)) {
      refuse(
          "tensors[{}] has {} tokens in a batch of {}, but tensors[0] has {} in a batch of {}; "
          "pass the layout, such as 'bhsd' if heads come before tokens{}",
          array.name.index, view.tokens, view.batch, first.tokens, first.batch,
          view.batch == first.batch ? ", or give each tensor a token_offset" : "");
    }
    task.first_token = operand.token_offset.value_or(0);
    if (task.first_token < 0 || task.first_token > kMaxTokens - view.tokens) {
      refuse("{} has token_offset {} for {} tokens, but a sequence has 0 to {} tokens", array.name,
             task.first_token, view.tokens, kMaxTokens);
    }
    problem_.batch = view.batch;
    problem_.tokens = std::max(problem_.tokens, task.first_token + view.tokens);
  }

  void same_tokens(const Array& array, const Task& task, View& view) const {
    set_view(array, layout_, task.head_dim(), view);
    if (view.batch != task.input.batch || view.tokens != task.input.tokens) {
      refuse("{} has batch {} and {} tokens, but its input has {} and {}", array.name, view.batch,
             view.tokens, task.input.batch, task.input.tokens);
    }
  }

 private:
  Layout layout_;
  Problem& problem_;
};

/// In a backward, which is `reversed`, the operand's `out_heads` are those of the task's input.
void resolve_head_map(const Call& call, std::size_t index, const Name& output, bool reversed,
                      Problem& problem) {
  const Task& task = problem.tasks[index];
  const std::int64_t in = task.input.heads;
  const std::int64_t out = task.output.heads;
  const std::optional<std::int64_t> asked = call.tensors[index].out_heads;
  if (asked && *asked != (reversed ? in : out))
    refuse("out_heads is {}, but tensor {} has an output of {} heads", *asked, index,
           reversed ? in : out);
  if (in == out) return;
  if (!asked) {
    refuse("{} has {} heads and its input {}; pass out_heads={} to repeat or sum them{}", output,
           out, in, reversed ? in : out,
           task.to_slots ? ", or cache_layout if the cache's heads lie elsewhere" : "");
  }
  if (in == 0 || out == 0 || std::max(in, out) % std::min(in, out) != 0) {
    refuse("{} has {} heads and its input {}; one must be a multiple of the other", output, out,
           in);
  }
  const HeadMap map = out > in ? HeadMap::repeat : HeadMap::sum;
  if (problem.operation.head_map != HeadMap::same && problem.operation.head_map != map) {
    refuse("{} has {} heads and its input {}, but one call cannot both repeat and sum heads",
           output, out, in);
  }
  if (call.norm.scope != NormScope::none) {
    refuse("{} has {} heads and its input {}, but a call with a norm keeps the heads", output, out,
           in);
  }
  problem.operation.head_map = map;
}

void resolve_write_back(const Call& call, std::size_t index, Problem& problem) {
  Task& task = problem.tasks[index];
  const auto refuse_if = [&](bool wrong, const char* reason) {
    if (wrong) refuse("{} is set, but {}", operand_name(index, "write_back"), reason);
  };
  refuse_if(task.in_place, "the output is the input");
  refuse_if(task.only_copies(), "the tensor is only copied");
  refuse_if(task.input.heads != task.output.heads, "the output has other heads");
  refuse_if(Channels{.pairing = call.pairing}.reorders(), "this pairing moves channels");
  refuse_if(call.scaling.span == ScaleSpan::sequence, "scales over sequences read the input twice");
  task.write_back = problem.operation.write_back = true;
}

void take_types(Task& task) {
  task.spec.input = task.input.dtype;
  task.spec.output = task.output.dtype;
}

}  // namespace

std::uint16_t head_dim_of(const Array& array) {
  const std::int64_t head_dim = array.rank == 0 ? 0 : array.size[array.rank - 1];
  if (head_dim < 2 || head_dim > kMaxHeadDim) {
    refuse("{} has shape {}, but head_dim, its last size, must be 2 to {}", array.name,
           array.shape(), kMaxHeadDim);
  }
  return static_cast<std::uint16_t>(head_dim);
}

void read_cache(const Array& array, Layout layout, bool paged, std::int64_t head_dim, View& view) {
  if (array.rank == 3 && paged) {
    refuse("{} has shape {}, but with cache_layout or a page table it needs a dimension of pages",
           array.name, array.shape());
  }
  set_view(array, layout, head_dim, view);
}

std::uint8_t read_token_scales(const Array& array, Layout layout, const View& scaled,
                               std::int64_t head_dim, View& view) {
  const std::int64_t blocks = array.rank == 0 ? 0 : array.size[array.rank - 1];
  set_view(array, layout, blocks, view);
  if (view.batch != scaled.batch || view.tokens != scaled.tokens || view.heads != scaled.heads ||
      view.group_size != 0 || blocks < 1 || blocks > kMaxScaleBlocks || head_dim % blocks != 0) {
    refuse(
        "{} has shape {}, but needs the output's batch {}, {} tokens and {} evenly spaced heads, "
        "and then 1 to {} blocks that divide head_dim {}",
        array.name, array.shape(), scaled.batch, scaled.tokens, scaled.heads, kMaxScaleBlocks,
        head_dim);
  }
  return static_cast<std::uint8_t>(blocks);
}

void resolve_operands(const Call& call, Arguments& arguments, Problem& problem) {
  ViewReader views(call, problem);
  problem.operation.page_table = call.pages.table.given();
  const Layout cache_layout = call.cache_layout.value_or(call.layout);
  for (std::size_t i = 0; i < call.tensors.size(); ++i) {
    const Operand& operand = call.tensors[i];
    Task& task = problem.tasks.emplace_back();
    const Name source = operand_name(i, "input");
    const Array& input = operand.write_back ? arguments.write(operand.input, source, kInputTypes)
                                            : arguments.read(operand.input, source, kInputTypes);
    const Name name = operand_name(i, "output");
    const Array& output = operand.to_slots
                              ? arguments.write(operand.output, name, kOutputTypes)
                              : arguments.write_or_reuse(operand.output, name, kOutputTypes, input);
    views.read_input(input, operand, task);
    resolve_treatment(call, i, task);
    task.in_place = &output == &input;
    task.to_slots = operand.to_slots;
    if (task.in_place) {
      task.output = task.input;
    } else if (task.to_slots) {
      read_cache(output, cache_layout, call.cache_layout || problem.operation.page_table,
                 task.head_dim(), task.output);
      problem.operation.slots = true;
    } else {
      views.same_tokens(output, task, task.output);
    }
    take_types(task);
    resolve_head_map(call, i, output.name, false, problem);
    problem.operation.head_scales |=
        resolve_scale(operand.scale, operand.scale_tensor, name, arguments, task);
    if (operand.write_back) resolve_write_back(call, i, problem);
    if (!operand.dynamic_scale.given()) continue;
    const Name of_scales = operand_name(i, "dynamic_scale");
    check_dynamic_scale(of_scales, operand.scale != 1.0 || operand.scale_tensor.given(), task);
    const Array& scales = arguments.write(operand.dynamic_scale, of_scales, {DType::fp32});
    if (call.scaling.span == ScaleSpan::sequence) {
      resolve_sequence_scales(scales, task);
    } else {
      task.spec.scale_blocks = read_token_scales(scales, task.to_slots ? cache_layout : call.layout,
                                                 task.output, task.head_dim(), task.found);
    }
  }
  resolve_scaling(call.scaling, problem);
  resolve_norm(call, arguments, problem);
  resolve_slots(call, arguments, problem);
}

void resolve_gradients(const Call& forward, const Gradients& gradients, Arguments& arguments,
                       Problem& problem) {
  if (gradients.size() != forward.tensors.size()) {
    refuse("there are {} gradients for {} tensors", gradients.size(), forward.tensors.size());
  }
  refuse_unused_pages(forward);
  resolve_scaling(forward.scaling, problem);
  ViewReader views(forward, problem);
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const Operand& operand = forward.tensors[i];
    if (operand.to_slots || operand.scale != 1.0 || operand.scale_tensor.given() ||
        operand.dynamic_scale.given() || operand.write_back) {
      refuse("{} is scaled, written back or written to slots, which has no backward",
             operand_name(i, "output"));
    }
    Task& task = problem.tasks.emplace_back();
    const Array& given =
        arguments.read(gradients[i].output, gradient_name(i, "output"), kInputTypes);
    const Array& wanted =
        arguments.write_or_reuse(gradients[i].input, gradient_name(i, "input"), kInputTypes, given);
    views.read_input(given, operand, task);
    resolve_treatment(forward, i, task);
    views.same_tokens(wanted, task, task.output);
    take_types(task);
    task.in_place = &wanted == &given;
    resolve_head_map(forward, i, wanted.name, true, problem);
    if (task.normalise) {
      const Array& saved = arguments.read(operand.input, operand_name(i, "input"), {wanted.dtype});
      views.same_tokens(saved, task, task.saved);
      if (task.saved.heads != task.output.heads) {
        refuse("{} has {} heads, but {} has {}", wanted.name, task.output.heads, saved.name,
               task.saved.heads);
      }
    }
  }
  problem.operation.backward = has_norm(problem);
  resolve_norm(forward, arguments, problem);
  resolve_totals(forward, gradients, arguments, problem);
}

}  // namespace ropejit
