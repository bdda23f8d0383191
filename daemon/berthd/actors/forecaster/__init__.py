"""The forecaster, which keeps the histories that batch capacity at a stated risk is predicted from."""
