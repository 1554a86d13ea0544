// Every head reads a table's row again, and so does every layer, so it is worth keeping.
#if __CUDA_ARCH__ >= 800
template <class Word>
DEVICE Word load_and_keep(const char* address) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  Word word;
  if constexpr (sizeof(Word) == 16) {
    asm volatile("ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                 : "l"(address), "l"(policy));
  } else if constexpr (sizeof(Word) == 8) {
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
