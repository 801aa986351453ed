"""The simulated work: many sites, a few of which train an MLP on Fashion-MNIST in each round."""
