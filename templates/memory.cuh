// ---- Memory. Elements travel as 32-bit words and are decoded only when used, so that a thread
// has all its loads in flight at once. No pointer is __restrict__: that would allow ld.global.nc,
// which is wrong in place and may be moved above the wait for the previous kernel.

#define DEVICE __device__ __forceinline__

template <class T, int N>
struct Packed {
  static constexpr int kBytes = N * T::kBytes;
  u32 word[(kBytes + 3) / 4];

  DEVICE auto operator[](int i) const { return T::get(word, i); }
};

// What a load asks of the L2 cache: nothing, to evict the line first, or to evict it last.
enum class Evict { normally, first, last };

template <class Word>
DEVICE Word load_and_keep(const char* address);

template <class Word, Evict kEvict = Evict::normally>
DEVICE Word load_word(const char* address) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kEvict == Evict::last) return load_and_keep<Word>(address);
#endif
  if constexpr (kEvict == Evict::first) return __ldcs(reinterpret_cast<const Word*>(address));
  return *reinterpret_cast<const Word*>(address);
}

template <bool kStreaming, class Word>
DEVICE void store_word(char* address, Word value) {
  if constexpr (kStreaming) {
    __stcs(reinterpret_cast<Word*>(address), value);
  } else {
    *reinterpret_cast<Word*>(address) = value;
  }
}

template <class T, int N, Evict kEvict = Evict::normally>
DEVICE Packed<T, N> load(const char* address) {
  constexpr int kBytes = Packed<T, N>::kBytes;
  Packed<T, N> data;
  if constexpr (kBytes >= 16) {
#pragma unroll
    for (int i = 0; i < kBytes / 4; i += 4, address += 16) {
      const auto quad = load_word<uint4, kEvict>(address);
      data.word[i] = quad.x;
      data.word[i + 1] = quad.y;
      data.word[i + 2] = quad.z;
      data.word[i + 3] = quad.w;
    }
  } else if constexpr (kBytes == 8) {
    const auto both = load_word<uint2, kEvict>(address);
    data = {{both.x, both.y}};
  } else if constexpr (kBytes == 4) {
    data.word[0] = load_word<u32, kEvict>(address);
  } else {
    data.word[0] = load_word<unsigned short, kEvict>(address);
  }
  return data;
}

template <bool kStreaming = false, class T, int N>
DEVICE void store(char* address, const Packed<T, N>& data) {
  constexpr int kBytes = Packed<T, N>::kBytes;
  const u32* word = data.word;
  if constexpr (kBytes >= 16) {
#pragma unroll
    for (int i = 0; i < kBytes / 4; i += 4, address += 16) {
      store_word<kStreaming>(address, uint4{word[i], word[i + 1], word[i + 2], word[i + 3]});
    }
  } else if constexpr (kBytes == 8) {
    store_word<kStreaming>(address, uint2{word[0], word[1]});
  } else if constexpr (kBytes == 4) {
    store_word<kStreaming>(address, word[0]);
  } else if constexpr (kBytes == 2) {
    store_word<kStreaming>(address, static_cast<unsigned short>(word[0]));
  } else {
    store_word<kStreaming>(address, static_cast<unsigned char>(word[0]));
  }
}

#ifdef __CUDA_ARCH__
DEVICE void prefetch_line(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
#endif

// Rounds N values to T.
template <class T, int N>
DEVICE Packed<T, N> encode(const float* values) {
  Packed<T, N> data;
#pragma unroll
  for (int i = 0; i < N; i += 2) T::template put<N>(data.word, i, values[i], values[i + (N > 1)]);
  return data;
}

// One index for each of N axes. The loads are in flight together.
template <int N>
DEVICE void load_indices(const IndexParams& index, u32 sample, u32 item, i64* out) {
  const char* address = index.data + sample * index.sample + item * index.item;
  if (index.wide) {
#pragma unroll
    for (int a = 0; a < N; ++a) out[a] = load_word<i64>(address + a * index.axis);
  } else {
#pragma unroll
    for (int a = 0; a < N; ++a) out[a] = load_word<int>(address + a * index.axis);
  }
}

DEVICE i64 load_index(const IndexParams& index, u32 sample, u32 item) {
  i64 value;
  load_indices<1>(index, sample, item, &value);
  return value;
}

// From sm_90 on a kernel may start while the one before it drains. Nothing may touch global memory
// before this call. The next kernel is let in only after it, so that no kernel can start while the
// one two before it still runs.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
