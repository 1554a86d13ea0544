#include "cli/launch_text.hpp"

#include <fmt/format.h>

#include <type_traits>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "runtime/plan/parameters.hpp"

namespace ropejit::cli {
namespace {

/// Flattens parameters into the path and the value of each number, pointer and divisor.
class Flattener {
 public:
  explicit Flattener(const PointerText& pointer_text) : pointer_text_(pointer_text) {}

  template <class T>
  void add(const std::string& path, const T& value) {
    if constexpr (std::is_array_v<T>) {
      for (std::size_t i = 0; i < std::size(value); ++i)
        add(fmt::format("{}[{}]", path, i), value[i]);
    } else if constexpr (std::is_pointer_v<T>) {
      const char* const cast = std::is_same_v<T, const float*>   ? "(const float*)"
                               : std::is_same_v<T, kernel::u32*> ? "(u32*)"
                                                                 : "";
      leaves.emplace_back(path, value == nullptr ? "nullptr" : cast + pointer_text_(path, value));
    } else if constexpr (std::is_same_v<T, kernel::u32>) {
      leaves.emplace_back(path, value == kNever ? "~0u" : std::to_string(value));
    } else {
      leaves.emplace_back(path, fmt::format("{}", value));
    }
  }

  void add(const std::string& path, const kernel::Divisor& d) {
    leaves.emplace_back(path, fmt::format("{{{}, {}, {}}}", d.value, d.multiplier, d.shift));
  }

// The binding does not compile for a struct of params.h that has gained or lost a member.
#define ROPEJIT_MEMBERS(Struct, ...)                               \
  void add(const std::string& path, const kernel::Struct& whole) { \
    const auto& [__VA_ARGS__] = whole;                             \
    add_each(path, #__VA_ARGS__, __VA_ARGS__);                     \
  }
  ROPEJIT_MEMBERS(ViewParams, data, batch, token, head, channel, group, members)
  ROPEJIT_MEMBERS(TensorParams, heads, fan, groups, rounds, rotate, normalise, token_offset,
                  inverse_length, input, output, scale_address, scale, indexed, capacity, page,
                  vectors)
  ROPEJIT_MEMBERS(IndexParams, data, axis, sample, item, wide, real)
  ROPEJIT_MEMBERS(PlaneParams, data, batch, row, head, column)
  ROPEJIT_MEMBERS(TableParams, first, second, down, right, rows, scale)
  ROPEJIT_MEMBERS(PositionParams, length, context_size, context_rank, begin, end, sequences,
                  grid_per_sample, origin, offsets, indices)
  ROPEJIT_MEMBERS(Section, lanes, groups, inner, batch_is_inner, tile_shift, slots, first_token,
                  tokens, first_group, tokens_ahead, samples_ahead, length, wrap, end_sample)
  ROPEJIT_MEMBERS(CheckParams, tokens, token_offset, first_slot, slots, cache_pages, page_rows,
                  most_tokens)
  ROPEJIT_MEMBERS(Params, start, start_pieces, first_block, first_sample, check_blocks,
                  early_trigger, epsilon, weight_offset, table, positions, rows, sections, tensors,
                  grids, shift, step, pages, page_bounds, sequence_ids, sequences, page_entries,
                  pass, spare_bits, writes_back, scale_floor, scale_step, found, check)
#undef ROPEJIT_MEMBERS

  // A struct with a base cannot be bound, so its members are counted by size.
  void add(const std::string& path, const kernel::ShiftParams& p) {
    const auto add_own = [&](const auto&... members) {
      static_assert(sizeof p == sizeof(kernel::Params) +
                                    round_up((sizeof members + ...), alignof(kernel::Params)));
      add_each(
          path,
          "sources, gathers, source_capacity, source_pages, in_place, writers, source_page, scales",
          members...);
    };
    add(path, static_cast<const kernel::Params&>(p));
    add_own(p.sources, p.gathers, p.source_capacity, p.source_pages, p.in_place, p.writers,
            p.source_page, p.scales);
  }

  std::vector<std::pair<std::string, std::string>> leaves;

 private:
  template <class... Members>
  void add_each(const std::string& path, std::string_view list, const Members&... values) {
    std::string joined(list);
    std::erase(joined, ' ');
    const std::vector<std::string_view> names = split_text(joined, ',');
    std::size_t next = 0;
    (add(fmt::format("{}.{}", path, names[next++]), values), ...);
  }

  const PointerText& pointer_text_;
};

}  // namespace

std::string assignments(const kernel::ShiftParams& params, const kernel::ShiftParams& before,
                        const PointerText& pointer_text) {
  Flattener now(pointer_text);
  Flattener old(pointer_text);
  now.add("p", params);
  old.add("p", before);
  std::string text;
  for (std::size_t i = 0; i < now.leaves.size(); ++i) {
    if (now.leaves[i] != old.leaves[i])
      text += fmt::format("  {} = {};\n", now.leaves[i].first, now.leaves[i].second);
  }
  return text;
}

}  // namespace ropejit::cli
