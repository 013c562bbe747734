#include "shards/matcher.h"

namespace shards {

Matcher::Matcher(const std::vector<Node>& nodes, bool over_bytes, Characters& characters)
    : nodes_(nodes), single_bytes_(over_bytes ? 256 : 128), characters_(characters) {
  for (int byte = 0; byte < single_bytes_; ++byte)
    byte_classes_[byte] = characters.class_of(over_bytes ? byte_character(byte) : byte);
  state_of({});
  state_of({int(nodes.size()) - 1});
}

Matcher::Move Matcher::state_of(const std::vector<int>& threads) {
  auto [entry, is_new] = known_.emplace(threads, Move(2 * moves_.size()));
  if (is_new) {
    if (states_.size() == 1 << 16) throw std::overflow_error("the pre-tokenizer's pattern needs over 65,536 states");
    states_.push_back(threads);
    moves_.resize(moves_.size() + Characters::kClasses, kUnknown);
  }
  return entry->second;
}

Matcher::Move Matcher::learn(size_t row, uint8_t next) {
  std::vector<int> advanced;
  bool accepted = advance(states_[row / Characters::kClasses], next, advanced);
  Move found = state_of(advanced) | accepted;
  return moves_[row + next] = found;
}

// Follows the threads in order of preference. One that accepts ends all those after it.
bool Matcher::advance(const std::vector<int>& threads, uint8_t next, std::vector<int>& advanced) const {
  std::vector<int> stack(threads.rbegin(), threads.rend());
  std::vector<bool> seen(nodes_.size());
  while (!stack.empty()) {
    int index = stack.back();
    stack.pop_back();
    if (seen[index]) continue;
    seen[index] = true;
    const Node& node = nodes_[index];
    if (node.kind == Node::accept) return true;
    if (node.kind == Node::either)
      stack.insert(stack.end(), {node.otherwise, node.next});
    else if (characters_.in_set(next, node.set) != (node.kind == Node::not_ahead))
      (node.kind == Node::consume ? advanced : stack).push_back(node.next);
  }
  return false;
}

// The class of a character's last byte, where the pattern reads bytes. A space has but one.
uint8_t Matcher::class_at_edge(char32_t character) const {
  return single_bytes_ == 256 ? byte_classes_[last_byte(character)] : characters_.class_of(character);
}

bool Matcher::may_cross(char32_t last, char32_t next) {
  uint8_t last_class = class_at_edge(last), next_class = class_at_edge(next);
  for (const Node& node : nodes_) {
    if (node.kind != Node::consume || !characters_.in_set(last_class, node.set)) continue;
    std::vector<int> advanced;
    bool differs = advance({node.next}, next_class, advanced) != advance({node.next}, Characters::kEnd, advanced);
    if (differs || !advanced.empty()) return true;
  }
  return false;
}

bool Matcher::always_matches_at(char32_t first) const {
  std::vector<int> advanced;
  advance(states_[1], class_at_edge(first), advanced);
  return std::any_of(advanced.begin(), advanced.end(), [&](int node) { return must_accept(node); });
}

bool Matcher::must_accept(int index) const {
  const Node& node = nodes_[index];
  if (node.kind == Node::either) return must_accept(node.otherwise) || must_accept(node.next);
  return node.kind == Node::accept;
}

}  // namespace shards
