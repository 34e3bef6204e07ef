// A training step as a user might write it, drawn from a seed: a model, padded targets and a loss of several terms.
#pragma once

#include <functional>
#include <string>

#include "tests/check.h"
#include "tests/parallel/random_model.h"

namespace shoal::test {

// What the manual promises for a loss.
enum class Promise { exact, exact_without_micro_batches, told };

struct Program {
  static constexpr std::int64_t length = 4, classes = 3;
  struct Inputs {
    Tensor logits, tokens, mask, errors;  // [rows, length, classes], and three of [rows, length]
    Tensor weight;
    std::int64_t padding;
  };
  struct Term {
    const char* name;
    Tensor (*of)(const Inputs&);
    Promise promise = Promise::exact;
  };

  nn::Sequential model;
  Tensor input, target;
  std::int64_t padding = -100;
  std::vector<Term> terms{};
  bool learned_factor = false;
  Promise promise = Promise::exact;
  std::string description{};

  // The loss, for this model or a clone of it.
  Criterion criterion_for(const nn::Sequential& trained) const {
    return [this, weight = trained.parameters().back()](const Tensor& output, const Tensor& tokens) {
      const Tensor logits = output.reshape({output.size(0), length, classes});
      const Inputs in{logits,
                      tokens,
                      (tokens != padding).to(DType::float64),
                      pow(sum(logits, 2) - 1, 2),
                      weight.to(output.device()),
                      padding};
      Tensor loss = terms[0].of(in);
      if (learned_factor) loss = loss * exp(-in.weight[0]);
      for (std::size_t i = 1; i < terms.size(); ++i)
        loss = i % 2 == 1 ? loss + 0.3 * terms[i].of(in) : loss - terms[i].of(in) / 2.5;
      return loss;
    };
  }
};

inline const std::vector<Program::Term>& loss_terms() {
  using In = const Program::Inputs&;
  static const std::vector<Program::Term> terms{
      {"cross_entropy",
       [](In in) { return cross_entropy(in.logits.flatten(0, 1), in.tokens.flatten(), {.ignore_index = in.padding}); }},
      {"cross_entropy by class first",
       [](In in) { return cross_entropy(in.logits.transpose(1, 2), in.tokens, {.ignore_index = in.padding}); }},
      {"cross_entropy of the second token",
       [](In in) {
         return cross_entropy(in.logits.transpose(0, 1)[1], in.tokens.transpose(0, 1)[1], {.ignore_index = in.padding});
       }},
      {"summed cross_entropy over its count",
       [](In in) {
         return cross_entropy(in.logits.flatten(0, 1), in.tokens.flatten(), {Reduction::sum, in.padding}) /
                sum(in.mask);
       }},
      {"masked mean", [](In in) { return sum(in.errors * in.mask) / sum(in.mask); }},
      {"guarded masked mean", [](In in) { return sum(in.errors * in.mask) / clamp(sum(in.mask), 1, 1e9); }},
      {"mean of sentences' means",
       [](In in) { return mean(sum(in.errors * in.mask, 1) / clamp(sum(in.mask, 1), 1, 1e9)); }},
      {"mean of means over the batch", [](In in) { return mean(mean(in.errors, 0)); }},
      {"mean", [](In in) { return mean(pow(in.logits, 2)); }},
      {"mse_loss", [](In in) { return mse_loss(mean(in.logits, 2), in.mask); }},
      {"sum over its rows", [](In in) { return sum(in.errors) / in.errors.size(0); }},
      {"mean over what the output selects",
       [](In in) {
         const Tensor chosen = (in.logits.detach() >= amax(in.logits.detach(), 2, true) - 0.2).to(DType::float64);
         return sum(in.logits * chosen) / sum(chosen);
       },
       Promise::exact_without_micro_batches},
      {"root of a mean", [](In in) { return sqrt(mean(in.errors)); }, Promise::told},
      {"variance over the batch", [](In in) { return mean(pow(in.errors - mean(in.errors, 0), 2)); }, Promise::told},
  };
  return terms;
}

inline Program random_program(unsigned seed, bool batch_norm) {
  Problem problem = random_problem(seed, batch_norm);
  std::mt19937 engine(seed);
  nn::Linear head(problem.model.parameters().back().size(0), Program::length * Program::classes);
  head.to(DType::float64);
  problem.model.push_back(head);

  // Ragged sentences, of which some are all padding. The last has at least two tokens.
  const std::int64_t rows = problem.input.size(0), padding = engine() % 2 == 0 ? -100 : 0;
  std::vector<std::int64_t> tokens;
  for (std::int64_t row = 0; row < rows; ++row) {
    const auto filled = static_cast<std::int64_t>(row + 1 == rows ? 2 + engine() % 3 : engine() % 2 * (engine() % 5));
    for (std::int64_t t = 0; t < Program::length; ++t)
      tokens.push_back(t < filled ? 1 + static_cast<std::int64_t>(engine() % 2) : padding);
  }
  Program program{problem.model, problem.input, tensor(tokens, {rows, Program::length}), padding};

  for (auto count = 1 + engine() % 3; count > 0; --count)
    program.terms.push_back(loss_terms()[engine() % loss_terms().size()]);
  program.learned_factor = engine() % 4 == 0;
  using In = const Program::Inputs&;
  if (engine() % 3 == 0) program.terms.push_back({"penalty", [](In in) { return sum(in.weight * in.weight); }});
  if (engine() % 12 == 0)
    program.terms.push_back({"plain sum", [](In in) { return 0.07 * sum(in.errors); }, Promise::told});
  if (engine() % 12 == 0) {
    program.learned_factor = false;
    program.terms = {{"library sum", [](In in) { return mse_loss(in.errors, in.mask, {Reduction::sum}); }}};
  }
  program.description = "seed " + std::to_string(seed) + (program.learned_factor ? ", a learned factor" : "");
  for (const Program::Term& term : program.terms) {
    program.promise = std::max(program.promise, term.promise);
    program.description.append(", ").append(term.name);
  }
  return program;
}

// `step` runs the program's forward and backward pass under a strategy, and gives the loss if it knows the whole
// batch's. It must be exact, unless the manual says that it warns. Gives whether it did.
inline bool check_program(const Program& program, bool micro_batches,
                          const std::function<Tensor(nn::Sequential&, const Criterion&)>& step) {
  INFO(program.description);
  nn::Sequential plain = nn::clone(program.model), model = nn::clone(program.model);
  const Tensor expected = program.criterion_for(plain)(plain.forward(program.input), program.target);
  expected.backward();
  Tensor loss;
  const std::string error = error_of([&] { loss = step(model, program.criterion_for(model)); });
  if (error != "(no Error)") {
    INFO(error);
    CHECK(program.promise >= (micro_batches ? Promise::exact_without_micro_batches : Promise::told));
    CHECK(lacking(error, {"shoal::allow"}) == "");
    return true;
  }
  if (loss.defined()) CHECK_CLOSE(loss, expected, 1e-9);
  for (std::size_t i = 0; i < plain.parameters().size(); ++i)
    CHECK(gradient_difference(model.parameters()[i], plain.parameters()[i], 1e-9) == "");
  return false;
}

}  // namespace shoal::test
