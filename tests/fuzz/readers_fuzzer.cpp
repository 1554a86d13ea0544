// Every reader of bytes that come from outside. The first character of an input picks the reader.
// Only ropejit::Error may come out of one.

#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "base/text.hpp"
#include "cache/records.hpp"
#include "generator/generate.hpp"
#include "generator/name.hpp"
#include "ropejit/model.hpp"

namespace {

using namespace ropejit;

void require(bool holds) {
  if (!holds) std::abort();
}

void require_plain(std::string_view name) {
  require(name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.-") ==
          std::string_view::npos);
}

void read_name(std::string_view name) {
  const Spec spec = parse_spec(name);
  require_plain(name);
  require(generate(spec).find(name) != std::string::npos);
}

template <class Record>
void read_record(std::string_view bytes, cache::Decoded<Record> (*decode)(std::string_view)) {
  const cache::Decoded<Record> found = decode(bytes);
  if (found.condition != cache::Condition::intact) return;
  require_plain(cache::file_name(found.record));
  require(decode(encode(found.record)).record == found.record);
}

/// Random bytes never pass a checksum, so they are also tried behind a valid one, and as the fields
/// of a valid envelope.
template <class Record>
void read_file(std::string_view bytes, cache::Decoded<Record> (*decode)(std::string_view)) {
  read_record(bytes, decode);
  read_record(std::string(bytes) + cache::checksum(bytes), decode);
  read_record(cache::seal(Record::kFormat, split_text(bytes, '|')), decode);
}

void read_config(std::string_view bytes) {
  const ModelDescription model = parse_model(bytes);
  require(!json_text(model).empty());
  for (const RopeDescription& rope : model.ropes) {
    const auto pairs =
        static_cast<std::int64_t>(pair_frequencies(rope, 1 << 20).radians_per_position.size());
    require(2 * pairs == rope.rotary_dim && rope.rotary_offset + rope.rotary_dim <= rope.head_dim);
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] int LLVMFuzzerTestOneInput(const std::uint8_t* data,
                                                                     std::size_t size) {
  if (size == 0) return 0;
  const std::string_view bytes(reinterpret_cast<const char*>(data) + 1, size - 1);
  try {
    if (data[0] == 'k') read_file(bytes, cache::decode_kernel);
    if (data[0] == 't') read_file(bytes, cache::decode_tuning);
    if (data[0] == 'n') read_name(bytes);
    if (data[0] == 'c') read_config(bytes);
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
