#include "decoding/word_tree.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "decoding/path.h"
#include "fsa/trie.h"

namespace asrloss::decoding {
namespace {

using Branches = std::vector<std::vector<WordTree::Branch>>;

// A branch for each stretch of the tree that a token spells.
Branches find_branches(const Trie& tree, const Pieces& pieces) {
  Trie backwards;
  std::multimap<int32_t, int32_t> tokens;
  for (const auto& [token, symbols] : pieces) {
    tokens.emplace(backwards.insert(0, symbols.rbegin(), symbols.rend()), token);
  }
  Branches branches(tree.size());
  for (int32_t node = 0; node < tree.size(); ++node) {
    if (pieces.empty() && tree.parent(node) != kNone) {
      branches[tree.parent(node)].push_back({tree.symbol(node), node});
    }
    for (int32_t at = node, suffix = 0; suffix != kNone && tree.parent(at) != kNone;) {
      suffix = backwards.find(suffix, tree.symbol(at));
      at = tree.parent(at);
      for (auto [token, end] = tokens.equal_range(suffix); token != end; ++token) {
        branches[at].push_back({token->second, node});
      }
    }
  }
  return branches;
}

}  // namespace

WordTree::WordTree(const std::vector<Spelling>& spellings, const Pieces& pieces, Silence silence,
                   int32_t separator, LanguageModel model)
    : lm_(std::move(model)),
      no_silence_(silence.token == kNone ? 0 : std::log1p(-silence.probability)) {
  // First words hang from kBeforeFirst and later ones from kSeparated, unless one tree serves both.
  const bool two_trees = std::any_of(spellings.begin(), spellings.end(), [](const Spelling& s) {
    return s.place != Spelling::kAnywhere;
  });
  Trie tree(kPrefixes);
  std::vector<std::vector<Ending>> endings;
  for (const Spelling& spelling : spellings) {
    if (spelling.symbols.empty() || lm_.guess(spelling.lm_symbol) == kImpossible) continue;
    for (const int32_t root : {kBeforeFirst, kSeparated}) {
      const bool is_first = root == kBeforeFirst;
      if (is_first ? !two_trees || spelling.place == Spelling::kLater
                   : spelling.place == Spelling::kFirst) {
        continue;
      }
      const int32_t node = tree.insert(root, spelling.symbols.begin(), spelling.symbols.end());
      endings.resize(tree.size());
      endings[node].push_back({spelling.word, spelling.lm_symbol, spelling.weight});
    }
  }
  endings.resize(tree.size());
  endings_ = Lists(endings);

  promises_.assign(tree.size(), {kImpossible, kImpossible});
  for (int32_t node = tree.size() - 1; node >= kPrefixes; --node) {
    Promise& promise = promises_[tree.parent(node)];
    const auto offer = [&](Promise other) {
      promise = {std::max(promise.lm, other.lm), std::max(promise.weight, other.weight)};
    };
    offer(promises_[node]);
    for (const Ending& ending : endings[node]) offer({lm_.guess(ending.lm_symbol), ending.weight});
  }

  Branches branches = find_branches(tree, pieces);
  if (!two_trees) branches[kBeforeFirst] = branches[kSeparated];
  if (separator == kNone) {
    branches[kAfterSilence] = branches[kSeparated];
  } else {
    branches[kBeforeFirst].push_back({separator, kBeforeFirst});
    branches[kAfterSilence].push_back({separator, kSeparated});
    branches[kSeparated].push_back({separator, kSeparated});
  }
  for (const auto& [before, after] :
       {std::pair(kStart, kBeforeFirst), {kAfterWord, kAfterSilence}}) {
    if (no_silence_ != kImpossible) branches[before] = branches[after];
    for (Branch& branch : branches[before]) branch.weight = no_silence_;
    if (silence.token != kNone && silence.probability > 0) {
      branches[before].push_back({silence.token, after, std::log(silence.probability)});
    }
  }
  for (std::vector<Branch>& list : branches) {
    for (Branch& branch : list) {
      branch.longer = promises_[branch.state];
      branch.ending = kImpossible;
      for (const Ending& ending : endings[branch.state]) {
        branch.ending = std::max(branch.ending, lm_.best(ending.lm_symbol));
      }
    }
  }
  branches_ = Lists(branches);
}

}  // namespace asrloss::decoding
