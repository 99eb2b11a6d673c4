from devmem.cli import main

raise SystemExit(main())
