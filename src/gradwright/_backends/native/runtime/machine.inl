// The machine that kernels run on: its instruction set, threads, caches and memory.

namespace gw::inline abi3 {
namespace {

// ATEN_CPU_CAPABILITY overrides what PyTorch detects, and so overrides this.
Isa detect_isa() {
  std::string name = at::get_cpu_capability();
  return name == "AVX512" ? Isa::avx512 : name == "AVX2" ? Isa::avx2 : Isa::baseline;
}

// Calls `work(0)` to `work(parts - 1)` on PyTorch's threads.
//
// at::parallel_for is inline OpenMP, which would tie us to one compiler's runtime. An iterator over a tensor with a byte
// for each part reaches the same pool through libtorch.
void in_parallel(int64_t parts, c10::function_ref<void(int64_t)> work) {
  thread_local std::optional<at::TensorIterator> iterator;
  if (!iterator || iterator->numel() != parts) {
    at::TensorIteratorConfig config;
    iterator.emplace(config.add_owned_const_input(at::detail::empty_cpu({parts}, at::kByte)).build());
  }
  const char* first = static_cast<const char*>(iterator->data_ptr(0));
  auto some = [&](char** data, const int64_t*, int64_t count, int64_t) {
    for (int64_t i = 0; i < count; ++i) work(data[0] - first + i);
  };
  iterator->for_each(at::TensorIteratorBase::loop2d_t(some), /*grain_size=*/1);
}

// For memory that is about to be written in full. Faulting it in page by page takes longer than most kernels do.
void prefer_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kWorthwhile = 4 << 20;
  if (tensor.nbytes() < kWorthwhile) return;
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  uintptr_t first = (begin + page - 1) / page * page, last = (begin + tensor.nbytes()) / page * page;
  // It is only advice, so a refusal is no error.
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

constexpr size_t kLine = 64;

// Whether a loop that touches this many bytes can't expect to find them in the cache, or to leave them there.
bool outgrows_cache(size_t bytes) {
  static const size_t last_level = [] {
    long found = 0;
#ifdef _SC_LEVEL3_CACHE_SIZE
    found = sysconf(_SC_LEVEL3_CACHE_SIZE);
#endif
    // A server reports the cache of all its cores together, of which ours get about this much.
    constexpr size_t kShare = 32 << 20;
    return found > 0 ? std::min<size_t>(found, kShare) : kShare;
  }();
  return bytes > last_level / 2;
}

// Memory that is wanted soon. It is a number, because it may lie past the end of its tensor.
struct Upcoming {
  // Into the second-level cache only: the first has the present tile.
  void prefetch(size_t offset) const { __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, 2); }
  // Into the first-level cache, for a tile that is fetched bit by bit and wanted next.
  void prefetch_near(size_t offset) const { __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, 3); }

  uintptr_t address;
  size_t bytes, width;
};

// Stores that go around the cache don't first read the line that they replace.
#if defined(__x86_64__)
[[GW_AVX512]] inline void bypass_avx512(char* to, const char* from) {
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), _mm512_loadu_si512(from));
}
[[GW_AVX2]] inline void bypass_avx2(char* to, const char* from) {
  for (size_t i = 0; i < kLine; i += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + i), _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + i)));
  }
}
#endif

template <void (*copy_line)(char*, const char*)>
GW_INLINE void copy_lines(char* to, const char* from, size_t bytes, c10::ArrayRef<Upcoming> upcoming) {
  for (size_t done = 0; done < bytes; done += kLine) {
    for (const Upcoming& next : upcoming) {
      if (done < next.bytes) next.prefetch(done);
    }
    copy_line(to + done, from + done);
  }
}

bool can_bypass_cache() { return isa != Isa::baseline; }

// Copies around the cache, and meanwhile fetches what is `upcoming` into it. `finish_bypassing` must follow.
void bypass_cache(char* to, const char* from, size_t bytes, c10::ArrayRef<Upcoming> upcoming) {
  size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kLine), lines = (bytes - head) / kLine * kLine;
#if defined(__x86_64__)
  if (isa == Isa::avx512) with_avx512<copy_lines<bypass_avx512>>(to + head, from + head, lines, upcoming);
  if (isa == Isa::avx2) with_avx2<copy_lines<bypass_avx2>>(to + head, from + head, lines, upcoming);
#endif
  if (lines == bytes) return;
  std::memcpy(to, from, head);
  std::memcpy(to + head + lines, from + head + lines, bytes - head - lines);
}

void finish_bypassing() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace

const Isa isa = detect_isa();

}  // namespace gw::inline abi3
