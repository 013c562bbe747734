// Looking at many bytes at once: bit masks, UTF-8 and hashing.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "shards are little-endian");

namespace shards {

// Buffers of text keep this many readable bytes after their end, so that loops may read whole vectors.
constexpr size_t kPadding = 64;

template <typename T>
inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// For short runs, faster than memcpy. It may read and write up to 32 bytes past their ends.
inline void copy_padded(void* to, const void* from, size_t size) {
  std::memcpy(to, from, 32);
  if (size > 32) std::memcpy(to, from, size);
}

using Bytes = uint8_t __attribute__((vector_size(16)));

// One bit for each lane of a comparison.
template <typename Lanes>
inline uint32_t bits(Lanes lanes) {
#ifdef __SSE2__
  return _mm_movemask_epi8(reinterpret_cast<__m128i>(lanes));
#else
  auto gather = [](uint64_t half) { return (half & 0x8080808080808080) * 0x0002040810204081 >> 56; };
  auto* halves = reinterpret_cast<const char*>(&lanes);
  return gather(load<uint64_t>(halves)) | gather(load<uint64_t>(halves + 8)) << 8;
#endif
}

// Bit i tells whether `test` holds for at[i], over 64 bytes.
template <typename Test>
inline uint64_t bits64(const char* at, Test test) {
  uint64_t mask = 0;
  for (int i = 0; i < 64; i += 16) mask |= uint64_t{bits(test(load<Bytes>(at + i)))} << i;
  return mask;
}

inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

// The character at `at` in valid UTF-8; moves past it.
inline char32_t next_character(const char*& at) {
  char32_t lead = uint8_t(*at++);
  if (lead < 0x80) return lead;
  if (lead < 0xE0) return (lead & 0x1F) << 6 | (*at++ & 0x3F);
  char32_t character = lead & (lead < 0xF0 ? 0x0F : 0x07);
  for (int rest = lead < 0xF0 ? 2 : 3; rest; --rest) character = character << 6 | (*at++ & 0x3F);
  return character;
}

inline char32_t last_character(std::string_view text) {
  const char* at = &text.back();
  while (is_continuation(*at)) --at;
  return next_character(at);
}

inline uint8_t last_byte(char32_t character) { return character < 0x80 ? character : 0x80 | (character & 0x3F); }

inline char* put_character(char32_t character, char* out) {
  int rest = (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
  *out++ = char(rest ? 0xFF80 >> rest | character >> 6 * rest : character);
  while (rest--) *out++ = char(0x80 | (character >> 6 * rest & 0x3F));
  return out;
}

// Needs kPadding readable bytes after the text.
inline bool is_utf8(std::string_view text) {
  uint64_t owed = 0;  // continuation bytes that the previous 64 bytes call for
  for (size_t done = 0; done < text.size(); done += 64) {
    const char* at = text.data() + done;
    uint64_t inside = text.size() - done < 64 ? (uint64_t{1} << (text.size() - done)) - 1 : ~uint64_t{0};
    uint64_t high = inside & bits64(at, [](Bytes b) { return b >= 0x80; });
    uint64_t leads = inside & bits64(at, [](Bytes b) { return b >= 0xC0; });
    uint64_t unusual = leads & bits64(at, [](Bytes b) { return Bytes(b - 0xC2) >= 0xE0 - 0xC2; });
    uint64_t expected = owed | leads << 1;
    owed = leads >> 63;
    for (; unusual; unusual &= unusual - 1) {
      int i = __builtin_ctzll(unusual);
      uint8_t lead = at[i], second = at[i + 1];
      bool overlong = lead < 0xC2 || (lead == 0xE0 && second < 0xA0) || (lead == 0xF0 && second < 0x90);
      bool no_character = lead > 0xF4 || (lead == 0xED && second >= 0xA0) || (lead == 0xF4 && second >= 0x90);
      if (overlong || no_character) return false;
      __uint128_t further = __uint128_t(lead < 0xF0 ? 0b100 : 0b1100) << i;
      expected |= uint64_t(further);
      owed |= uint64_t(further >> 64);
    }
    if (expected != (high & ~leads)) return false;
  }
  return !owed;
}

inline uint64_t fold(uint64_t a, uint64_t b) {
  __uint128_t product = __uint128_t(a) * b;
  return uint64_t(product) ^ uint64_t(product >> 64);
}

// Chooses the held-out documents, so it must never change.
inline uint64_t content_hash(std::string_view text) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  uint64_t hash = text.size(), tail = 0;
  for (; text.size() >= 8; text.remove_prefix(8)) hash = fold(hash ^ load<uint64_t>(text.data()), kOdd);
  std::memcpy(&tail, text.data(), text.size());
  return fold(fold(hash ^ tail, kOdd), kOdd);
}

}  // namespace shards
