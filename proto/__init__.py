"""The wire protocol. `make proto` regenerates the code from federation.proto."""
