"""What rerun.py and upgrade_run.py know about a run that was made earlier. None of it imports that run's script.

Both:            scripts.py reads a script's flags and spells them, and records.py reads a run's args.json.
rerun.py:        sources.py fetches a run, code.py finds its files, launch.py writes run.sh, and gaps.py says what
                 is lacking or differs.
upgrade_run.py:  old_settings.py and old_models.py work out the new files, changes.py writes them, and resume.py gives
                 the command that goes on.
"""
