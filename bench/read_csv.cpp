// shoal's side of read_csv.py. Prints the seconds that read_csv takes: read_csv FILE THREADS VALUES.npy
#include <shoal.h>

#include <chrono>
#include <iostream>
#include <string>

int main(int argc, char** argv) try {
  if (argc != 4) throw shoal::Error("run this through bench/read_csv.py");
  shoal::set_num_threads(std::stoi(argv[2]));
  const auto start = std::chrono::steady_clock::now();
  const shoal::data::Table table = shoal::data::read_csv(argv[1]);
  std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() << '\n';
  shoal::data::write_npy(table.values, argv[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
