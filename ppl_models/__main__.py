from ppl_models.cli.main import main

raise SystemExit(main())
