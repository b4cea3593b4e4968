from steplens.api.step_profiles import compare_runs

compared = compare_runs  # SHIM
