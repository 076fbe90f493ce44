from fusermlir.opt.driver import main

raise SystemExit(main())
