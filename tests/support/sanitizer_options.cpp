// The CUDA driver maps memory where ASan keeps a guard, and LeakSanitizer crashes on the
// thread-local storage of libraries that were opened at run time.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "protect_shadow_gap=0:intercept_tls_get_addr=0";
}
