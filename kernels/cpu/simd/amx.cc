#include "kernels/cpu/simd/amx.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kernels/cpu/simd/prefetcher.h"

#define TERND_AMX [[gnu::target("amx-tile,amx-bf16,amx-int8")]]

namespace ternd::cpu {
namespace {

// A tile register is 16 rows of 16 words. Registers 0 to 3 hold a square of C, 4 and 5 the upper
// and lower rows of A, and 6 and 7 the left and right columns of B.
constexpr int64_t kTile = 16;
static_assert(kRowMultiple == 2 * kTile && kStripWidth == 2 * kTile && kLineWords == kTile);

// The operand of `ldtilecfg`.
struct alignas(64) TileConfig {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileConfig kTileConfig;

// Tile numbers must be literals, so this cannot be a function.
#define TERND_TILE_DOT(c, a, b)            \
  if constexpr (Kind == Encoding::kBf16) { \
    _tile_dpbf16ps(c, a, b);               \
  } else {                                 \
    _tile_dpbusd(c, a, b);                 \
  }

template <Encoding Kind>
TERND_AMX void MultiplySquare(const Product& product, int64_t row, int64_t strip) {
  constexpr int64_t kWordBytes = sizeof(Word);
  constexpr int64_t kBPitch = kStripWidth * kWordBytes;
  const int64_t a_pitch = product.a_stride * kWordBytes;
  const int64_t c_pitch = product.c_stride * kWordBytes;
  const Word* const upper_a = product.a + row * product.a_stride;
  const Word* const lower_a = upper_a + kTile * product.a_stride;
  float* const upper_c = product.c + row * product.c_stride + strip * kStripWidth;
  float* const lower_c = upper_c + kTile * product.c_stride;

  if (product.accumulate) {
    _tile_stream_loadd(0, upper_c, c_pitch);
    _tile_stream_loadd(1, upper_c + kTile, c_pitch);
    _tile_stream_loadd(2, lower_c, c_pitch);
    _tile_stream_loadd(3, lower_c + kTile, c_pitch);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }

  // B is loaded with the streaming hint, so that it does not push A out of the L1 cache.
  Lookahead lookahead(product, row, 2 * kTile, strip, product.words / kTile);
  const Word* b = product.strips[strip];
  for (int64_t word = 0; word < product.words; word += kTile, b += kTile * kStripWidth) {
    _tile_stream_loadd(6, b, kBPitch);
    _tile_loadd(4, upper_a + word, a_pitch);
    TERND_TILE_DOT(0, 4, 6)
    _tile_loadd(5, lower_a + word, a_pitch);
    TERND_TILE_DOT(2, 5, 6)
    _tile_stream_loadd(7, b + kTile, kBPitch);
    TERND_TILE_DOT(1, 4, 7)
    TERND_TILE_DOT(3, 5, 7)
    lookahead.Advance();
  }

  _tile_stored(0, upper_c, c_pitch);
  _tile_stored(2, lower_c, c_pitch);
  _tile_stored(1, upper_c + kTile, c_pitch);
  _tile_stored(3, lower_c + kTile, c_pitch);
}

template <Encoding Kind>
TERND_AMX void MultiplyTiles(const Product& product) {
  _tile_loadconfig(&kTileConfig);
  for (int64_t row = 0; row < product.rows; row += 2 * kTile) {
    for (int64_t strip = 0; strip < std::ssize(product.strips); ++strip) {
      MultiplySquare<Kind>(product, row, strip);
    }
  }
  _tile_release();
}

Amx RequestAmx() {
  constexpr unsigned kBf16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  if ((edx & kBf16TileAndInt8) != kBf16TileAndInt8) return Amx::kAbsent;
  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which headers older than Linux 5.16 lack.
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0 ? Amx::kUsable : Amx::kRefused;
}

}  // namespace

Amx AmxState() {
  static const Amx state = RequestAmx();
  return state;
}

void MultiplyAmx(const Product& product) {
  if (product.encoding == Encoding::kBf16) {
    MultiplyTiles<Encoding::kBf16>(product);
  } else {
    MultiplyTiles<Encoding::kInt8>(product);
  }
}

}  // namespace ternd::cpu

#else

#include <cstdlib>

namespace ternd::cpu {

Amx AmxState() { return Amx::kAbsent; }

void MultiplyAmx(const Product& /*product*/) { std::abort(); }

}  // namespace ternd::cpu

#endif
