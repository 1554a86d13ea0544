#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ropejit/call.hpp"
#include "ropejit/error.hpp"

// What RoPE a model uses, from its config.json. All of this is host arithmetic: it needs no GPU.

namespace ropejit {

/// A config that is larger, holds more values or nests deeper is refused.
inline constexpr std::size_t kMaxConfigBytes = std::size_t{16} << 20;
inline constexpr std::size_t kMaxConfigValues = 1'000'000;
inline constexpr int kMaxConfigDepth = 64;

/// How frequencies are stretched for long contexts. Names and formulas are those of transformers.
struct Scaling {
  enum class Kind : std::uint8_t { none, linear, dynamic, yarn, llama3, longrope, proportional };

  Kind kind = Kind::none;
  double factor = 1.0;
  /// The trained length, for dynamic, yarn, llama3 and longrope.
  std::int64_t original_length = 0;
  /// Multiplies cos and sin; under longrope, `long_scale` does past `original_length`.
  double scale = 1.0;
  double long_scale = 1.0;
  double beta_fast = 32.0;             ///< yarn
  double beta_slow = 1.0;              ///< yarn
  bool truncate = true;                ///< yarn
  double low_freq_factor = 1.0;        ///< llama3
  double high_freq_factor = 4.0;       ///< llama3
  std::vector<double> short_factor{};  ///< longrope: one divisor per pair
  std::vector<double> long_factor{};   ///< longrope
  double turning_fraction = 1.0;       ///< proportional: the other pairs have frequency 0
};

/// Which frequency a pair gets, when it is pair j of P in all and pair i of the n of axis a.
enum class Ladder : std::uint8_t {
  shared,    ///< theta^(-j / P): language models, with one axis or several.
  per_axis,  ///< theta^(-i / n): each axis restarts, as in video models and vision towers.
  dealt,     ///< theta^(-(i * axes + a) / P): one ladder dealt to the axes in turn, as in Pixtral.
};

/// The norm that a model gives q and k, and the vectors that it has for it.
struct ModelNorm {
  Norm norm{};
  bool weight = false;
  bool bias = false;
  bool head_weights = false;  ///< The norm is per head, and each head has vectors of its own.
};

/// One RoPE of a model. The fields that `Call` also has mean the same here.
struct RopeDescription {
  /// The tower, then the layer type where they differ: "text.full_attention", "vision".
  std::string name{};
  std::string model_type{};
  std::int64_t head_dim = 0;
  std::int64_t rotary_dim = 0;
  std::int64_t rotary_offset = 0;
  Pairing pairing = Pairing::half_split;
  PerAxis split{};  ///< Never empty.
  AxisOrder axis_order = AxisOrder::sections;
  Ladder ladder = Ladder::shared;
  double theta = 10000.0;
  Scaling scaling{};
  /// Whether the model's tokens fill a `Grid`. Otherwise they come with `Ids`.
  bool grid = false;
  /// Heads of q and of k; 0 where unknown.
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::optional<DType> dtype{};  ///< Where the config names one.
  /// Height and width, for a model whose pipeline spreads a grid of any other size over these
  /// positions. `fit_grid` does the same.
  PerAxis trained_grid{};
  ModelNorm qk_norm{};  ///< Of any kind and order.
  /// The pairing that also gives the model's own order of channels. Where that differs from
  /// `pairing`, as in DeepSeek-V3, both give the same products of q and k.
  Pairing model_pairing = Pairing::half_split;
  /// Under latent attention, the channels that a cache holds before k's rotated ones. 0 for other
  /// models, and where the config does not say.
  std::int64_t latent_dim = 0;
  /// The axes of `split` are the model's from last to first: the width turns the first pairs,
  /// though its ids give the height first. A `Call` needs the ids in that reversed order.
  bool reversed_axes = false;
  /// The model centres or spreads an image's grid by a rule that `fit_grid` does not have.
  bool moves_grid = false;
  /// The release whose code the family was compared with, such as "transformers 5.27.1", or empty.
  std::string checked_against{};
};

/// A RoPE that the model has and rope-jit cannot describe.
struct UnsupportedRope {
  std::string name;
  std::string reason;
};

struct ModelDescription {
  std::vector<RopeDescription> ropes{};  ///< Never empty; the main tower comes first.
  std::vector<UnsupportedRope> unsupported{};
};

/// What a config lacks or has wrong. Whatever is set here wins, in the main tower. Messages name
/// each field as a command-line option and as a Python keyword.
struct RopeOptions {
  /// Read the config as one of this known type.
  std::string model_type{};
  /// With this, the usual fields of an unknown type are read, and none has a default.
  std::optional<Pairing> pairing{};
  std::optional<std::int64_t> head_dim{};
  std::optional<std::int64_t> rotary_dim{};
  std::optional<std::int64_t> rotary_offset{};
  std::optional<double> theta{};
  /// "none", or a JSON object as configs hold it: {"rope_type": "linear", "factor": 4}.
  /// Its rope_theta and partial_rotary_factor count unless `theta` and `rotary_dim` are set.
  std::string scaling{};
  /// In pairs or in channels. Where the config has no axes, `ladder` then defaults to per_axis.
  PerAxis split{};
  std::optional<AxisOrder> axis_order{};
  std::optional<Ladder> ladder{};
};

/// Reads a config.json or a params.json in UTF-8: the file, its folder, or a pipeline's. Throws
/// `Error`: `unsupported` for an unknown or refused type or scaling, and for a key that would
/// change the rotation and is not read; `io_failed` for a file that cannot be read; else
/// `invalid_argument`.
[[nodiscard]] ROPEJIT_API ModelDescription read_model(const std::filesystem::path& path,
                                                      const RopeOptions& options = {});

/// The same, from the bytes of a config.
[[nodiscard]] ROPEJIT_API ModelDescription parse_model(std::string_view config,
                                                       const RopeOptions& options = {});

/// A RoPE with no config. Only `head_dim` is needed: all of it rotates, half-split, at theta 10000.
[[nodiscard]] ROPEJIT_API RopeDescription describe_rope(const RopeOptions& options);

/// The `model_type` and `_class_name` values that are described or refused with a reason, sorted.
[[nodiscard]] ROPEJIT_API std::vector<std::string> known_model_types();

/// The JSON text {"ropes": [...], "unsupported": [...]}.
[[nodiscard]] ROPEJIT_API std::string json_text(const ModelDescription& model);

/// The arguments of `frequencies(...)`, still on the host.
struct PairFrequencies {
  std::vector<double> radians_per_position;
  double scale = 1.0;
};

/// `length` is the greatest position plus one. Only dynamic and longrope scaling look at it.
[[nodiscard]] ROPEJIT_API PairFrequencies pair_frequencies(const RopeDescription& rope,
                                                           std::int64_t length = 0);

/// The positions that the model's pipeline gives a grid of these sizes: whole numbers, or with a
/// `trained_grid` those that spread its height and width over that.
[[nodiscard]] ROPEJIT_API Grid fit_grid(const RopeDescription& rope, const PerAxis& sizes);

}  // namespace ropejit
