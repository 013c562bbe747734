// Megatron's .bin and .idx files, streamed in bounded memory.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shards {

// Documents, end to end, as they go into a .bin file.
struct Tokens {
  explicit Tokens(size_t id_bytes) : id_bytes(id_bytes) {}
  void add_document(const uint32_t* ids, size_t count);

  size_t id_bytes;  // 2 or 4
  std::vector<char> bytes;
  std::vector<int32_t> lengths;
};

// Adds to STEM.bin and STEM.lengths, which grow at their ends alone, so that a killed job can cut them back.
void append_tokens(const std::string& stem, const Tokens& tokens);

// Writes STEM.idx from STEM.lengths.
void write_index(const std::string& stem, size_t id_bytes);

}  // namespace shards
