"""One line each for other training frameworks. A framework is imported only when it is used."""
