#include "shards/writer.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <system_error>
#include <utility>

namespace shards {
namespace {

class File {
 public:
  File(std::string path, const char* mode) : path_(std::move(path)), file_(std::fopen(path_.c_str(), mode)) {
    check(file_);
  }
  File(const File&) = delete;
  ~File() {
    if (file_) std::fclose(file_);
  }

  template <typename T>
  File& write(const T* values, size_t count) {
    check(!count || std::fwrite(values, sizeof(T), count, file_) == count);
    return *this;
  }

  // Calls `use(values, count)` over the whole file.
  template <typename Use>
  void scan(Use use) {
    std::vector<int32_t> values(1 << 16);
    std::rewind(file_);
    while (size_t count = std::fread(values.data(), sizeof(int32_t), values.size(), file_)) use(values.data(), count);
    check(!std::ferror(file_));
  }

  // A full disk may show only here.
  void close() { check(std::fclose(std::exchange(file_, nullptr)) == 0); }

 private:
  void check(bool succeeded) const {
    if (!succeeded) throw std::system_error(errno, std::generic_category(), path_);
  }

  std::string path_;
  std::FILE* file_;
};

}  // namespace

void Tokens::add_document(const uint32_t* ids, size_t count) {
  lengths.push_back(int32_t(count));
  size_t used = bytes.size();
  bytes.resize(used + count * id_bytes);
  if (id_bytes == 2)
    std::copy_n(ids, count, reinterpret_cast<uint16_t*>(bytes.data() + used));
  else
    std::copy_n(ids, count, reinterpret_cast<uint32_t*>(bytes.data() + used));
}

void append_tokens(const std::string& stem, const Tokens& tokens) {
  File(stem + ".bin", "ab").write(tokens.bytes.data(), tokens.bytes.size()).close();
  File(stem + ".lengths", "ab").write(tokens.lengths.data(), tokens.lengths.size()).close();
}

void write_index(const std::string& stem, size_t id_bytes) {
  constexpr uint8_t kUint16 = 8, kInt32 = 4;
  File lengths(stem + ".lengths", "rb"), index(stem + ".idx", "wb");
  uint64_t version = 1, documents = 0;
  lengths.scan([&](const int32_t*, size_t count) { documents += count; });
  uint64_t counts[] = {documents, documents + 1};
  index.write("MMIDIDX\0\0", 9).write(&version, 1).write(id_bytes == 2 ? &kUint16 : &kInt32, 1).write(counts, 2);
  lengths.scan([&](const int32_t* values, size_t count) { index.write(values, count); });

  // The byte offset of each sequence, then the first sequence of each document and the end of the last.
  std::vector<int64_t> column;
  int64_t total = 0;
  auto write_running_sum = [&](auto step) {
    total = 0;
    lengths.scan([&](const int32_t* values, size_t count) {
      column.resize(count);
      for (size_t i = 0; i < count; ++i) column[i] = std::exchange(total, total + step(values[i]));
      index.write(column.data(), count);
    });
  };
  write_running_sum([&](int64_t length) { return length * int64_t(id_bytes); });
  write_running_sum([](int64_t) { return 1; });
  index.write(&total, 1).close();
}

}  // namespace shards
