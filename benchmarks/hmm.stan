// Diagonal Gaussian states. All log densities come from one matrix product with fixed data.
data {
  int frames, features, states;
  matrix[features, frames] values;
}
transformed data {
  matrix[2 * features + 1, frames] powers
      = append_row(append_row(square(values), values), ones_row_vector(frames));
}
parameters {
  simplex[states] initial;
  row_stochastic_matrix[states, states] transition;
  matrix[states, features] means;
  matrix<lower=0>[states, features] scales;
}
model {
  matrix[states, features] precisions = inv_square(scales);
  vector[states] constants
      = (-0.5 * precisions .* square(means) - log(scales)) * ones_vector(features);
  matrix[states, 2 * features + 1] weights
      = append_col(append_col(-0.5 * precisions, precisions .* means), constants);
  to_vector(means) ~ normal(0, 5);
  to_vector(scales) ~ lognormal(0, 1);
  target += hmm_marginal(weights * powers, transition, initial);
}
