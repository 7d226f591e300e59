"""Every private or recent name of Optuna, of torch and of their libraries."""
