#pragma once

#include "basics.cuh"

// ---- Memory. Elements travel as 32-bit words and are decoded only when used, so that a thread
// has all its loads in flight at once. No pointer is __restrict__: that would allow ld.global.nc,
// which is wrong in place and may be moved above the wait for the previous kernel.

template <class Type, int N> struct Packed { u32 word[(N * Type::kBytes + 3) / 4]; };

enum class Use { tensor, table, other };  // The kernel's cache hints go by this.

#if __CUDA_ARCH__ >= 800
template <class Word> DEVICE Word load_narrow_word(const char* address, u64 policy) {
  Word word;
  if constexpr (sizeof(Word) == 8) {
    asm volatile("ld.global.L2::cache_hint.v2.b32 {%0, %1}, [%2], %3;"
                 : "=r"(word.x), "=r"(word.y)
                 : "l"(address), "l"(policy));
  } else if constexpr (sizeof(Word) == 4) {
    asm volatile("ld.global.L2::cache_hint.b32 %0, [%1], %2;"
                 : "=r"(word)
                 : "l"(address), "l"(policy));
  } else {
    asm volatile("ld.global.L2::cache_hint.b16 %0, [%1], %2;"
                 : "=h"(word)
                 : "l"(address), "l"(policy));
  }
  return word;
}
#endif

template <class Word, Use kUse> DEVICE Word load_word(const char* address) {
  if constexpr (kKeepTable) {
#if __CUDA_ARCH__ >= 800
    if constexpr (kUse == Use::table) {  // Every head reads its row again, and so does every layer.
      u64 policy;
      asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
      Word word;
      if constexpr (sizeof(Word) == 16) {
        asm volatile("ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                     : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                     : "l"(address), "l"(policy));
      }
      if constexpr (kNarrowAccesses) {
        if constexpr (sizeof(Word) < 16) word = load_narrow_word<Word>(address, policy);
      }
      return word;
    }
#endif
  }
  if constexpr (kStreamLoads) {
    if constexpr (kUse == Use::tensor) return __ldcs(reinterpret_cast<const Word*>(address));
  }
  return *reinterpret_cast<const Word*>(address);
}

template <class Type, int N, Use kUse> DEVICE Packed<Type, N> load_narrow(const char* address) {
  if constexpr (N * Type::kBytes == 8) {
    const auto both = load_word<uint2, kUse>(address);
    return {{both.x, both.y}};
  } else if constexpr (N * Type::kBytes == 4) {
    return {{load_word<u32, kUse>(address)}};
  } else if constexpr (N * Type::kBytes == 2) {
    return {{load_word<unsigned short, kUse>(address)}};
  } else {
    return {{load_word<unsigned char, kUse>(address)}};
  }
}

template <class Type, int N, Use kUse> DEVICE Packed<Type, N> load(const char* address) {
  Packed<Type, N> data;
  if constexpr (kNarrowAccesses) {
    if constexpr (N * Type::kBytes < 16) data = load_narrow<Type, N, kUse>(address);
  } else {
    static_assert(N * Type::kBytes >= 16);
  }
  UNROLL(i, N * Type::kBytes / 16) {
    const auto quad = load_word<uint4, kUse>(address + 16 * i);
    const u32 words[] = {quad.x, quad.y, quad.z, quad.w};
    UNROLL(k, 4) data.word[4 * i + k] = words[k];
  }
  return data;
}

template <Use kUse, class Word> DEVICE void store_word(char* address, Word value) {
  if constexpr (kStreamStores) {
    if constexpr (kUse == Use::tensor) return __stcs(reinterpret_cast<Word*>(address), value);
  }
  *reinterpret_cast<Word*>(address) = value;
}

template <Use kUse, class Type, int N>
DEVICE void store(char* address, const Packed<Type, N>& data) {
  if constexpr (kNarrowAccesses) {
    const u32* word = data.word;
    constexpr int kBytes = N * Type::kBytes;
    if constexpr (kBytes == 8) store_word<kUse>(address, uint2{word[0], word[1]});
    if constexpr (kBytes == 4) store_word<kUse>(address, word[0]);
    if constexpr (kBytes == 2) store_word<kUse>(address, static_cast<unsigned short>(word[0]));
    if constexpr (kBytes == 1) store_word<kUse>(address, static_cast<unsigned char>(word[0]));
  }
  UNROLL(i, N * Type::kBytes / 16) {
    const u32* word = data.word + 4 * i;
    if constexpr (kStreamStores) {
      store_word<kUse>(address + 16 * i, uint4{word[0], word[1], word[2], word[3]});
    } else {
      reinterpret_cast<uint4*>(address)[i] = {word[0], word[1], word[2], word[3]};
    }
  }
}

template <class Type, int N> DEVICE Packed<Type, N> encode(const float* x) {
  Packed<Type, N> data;
  UNROLL(i, (N + 1) / 2) Type::template put<N>(data.word, 2 * i, x[2 * i], x[2 * i + (N > 1)]);
  return data;
}
