"""Each module is one suite, with a function `generate_rows(seed)`."""
