"""Every private or recent name of Optuna, of torch and of their libraries.

`probing` says what happens where the installed release lacks one.
"""
