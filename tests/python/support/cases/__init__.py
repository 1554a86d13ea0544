"""Calls beside their formulas. Importing a module registers its cases in `case.CASES`."""
