// viewer PORT COLUMNS ROWS X_MM Y_MM FRAME...
// Sends raw 8-bit frames to loopback with the reference library. After each reply it prints the
// status, whether the timestamp came back, the image's name, and the points that Slicer would show.
#include <igtlClientSocket.h>
#include <igtlImageMessage.h>
#include <igtlPointMessage.h>
#include <igtlStringMessage.h>

#include <fstream>
#include <iostream>
#include <sstream>
#include <string>

// Null if the library rejects the body, whereupon a viewer keeps what it had.
template <class Message>
typename Message::Pointer receive(igtl::ClientSocket* link, unsigned fraction, bool& stamped) {
  auto header = igtl::MessageHeader::New();
  header->InitPack();
  link->Receive(header->GetPackPointer(), header->GetPackSize());
  header->Unpack();
  unsigned seconds, returned;
  header->GetTimeStamp(&seconds, &returned);
  stamped = stamped && returned == fraction;
  auto message = Message::New();
  message->SetMessageHeader(header);
  message->AllocatePack();
  if (message->GetPackBodySize()) link->Receive(message->GetPackBodyPointer(), message->GetPackBodySize());
  if (message->Unpack(true) & igtl::MessageHeader::UNPACK_BODY) return message;
  return nullptr;
}

int main(int count, char** arguments) {
  auto link = igtl::ClientSocket::New();
  if (link->ConnectToServer("127.0.0.1", std::stoi(arguments[1]))) return 1;
  const int columns = std::stoi(arguments[2]), rows = std::stoi(arguments[3]);
  const float x = std::stof(arguments[4]), y = std::stof(arguments[5]);
  std::string shown;
  for (int index = 6; index < count; ++index) {
    auto image = igtl::ImageMessage::New();
    image->SetDeviceName("Probe");
    image->SetDimensions(columns, rows, 1);
    image->SetSpacing(x, y, 1);
    image->SetOrigin(x * (columns - 1) / 2, y * (rows - 1) / 2, 0);  // The library's is the centre.
    image->SetScalarTypeToUint8();
    image->AllocateScalars();
    std::ifstream(arguments[index], std::ios::binary)
        .read(static_cast<char*>(image->GetScalarPointer()), columns * rows);
    const unsigned fraction = 0x9e3779b1u * index;
    image->SetTimeStamp(1800000000, fraction);
    image->Pack();
    link->Send(image->GetPackPointer(), image->GetPackSize());

    bool stamped = true;
    auto points = receive<igtl::PointMessage>(link, fraction, stamped);
    auto status = receive<igtl::StringMessage>(link, fraction, stamped);
    if (points.IsNotNull()) {
      std::ostringstream text;
      for (int number = 0; number < points->GetNumberOfPointElement(); ++number) {
        igtl::PointElement::Pointer point;
        points->GetPointElement(number, point);
        igtlUint8 colour[4];
        igtlFloat32 place[3];
        point->GetRGBA(colour);
        point->GetPosition(place);
        if (!number) text << point->GetOwner();
        if (colour[3]) text << ' ' << place[0] << ' ' << place[1];
      }
      shown = text.str();
    }
    std::cout << status->GetString() << ' ' << stamped << ' ' << shown << '\n';
  }
}
